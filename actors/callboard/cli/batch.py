"""`callboard batch`"""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import anyio
import typer

import callboard
from callboard.cli import batch_files
from callboard.cli.batch_files import Line, Tally
from callboard.cli.batch_queue import BatchQueue
from callboard.cli.failures import errors_as_exit
from callboard.cli.flags import EngineFlags, ModelFlags

SOME_LINES_FAILED = 3


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="A request on each line.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Created, or continued.")],
    loading: ModelFlags,
    engine: EngineFlags,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, max=1e6, help="For lines that give none.", show_default="the model's"),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=0, help="For lines that give none.", show_default="no limit")
    ] = None,
) -> None:
    """Answer a file of requests, in order. Run it again to go on after an interruption."""
    defaults = {"temperature": temperature, "max_tokens": max_tokens}
    model = os.path.normpath(loading.model)
    run = json.dumps([model, loading.dtype, loading.quantize, temperature, max_tokens])
    with (
        errors_as_exit(),
        _file_errors(),
        batch_files.open_input(source) as requests,
        batch_files.open_output(target) as output,
    ):
        total = sum(1 for _ in batch_files.read_lines(requests, run))
        lines = batch_files.read_lines(requests, run)
        tally, unfinished = batch_files.resume(output, lines)
        if tally.done < total:
            loaded = loading.load()

            async def answer_all() -> None:
                async with callboard.open_runtime(loaded, **engine.settings()) as runtime:
                    with _Writer(output, tally, total) as writer:
                        queue = BatchQueue(runtime, defaults, writer.write)
                        await queue.run(itertools.chain(unfinished, lines))

            anyio.run(answer_all)
            os.fsync(output.fileno())
    typer.echo(f"{tally.done - tally.failed} answered, {tally.failed} failed", err=True)
    if tally.failed:
        raise typer.Exit(SOME_LINES_FAILED)


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise callboard.CallboardError(str(error)) from None


class _Writer:
    """Appends records, and reports progress and bad lines on stderr."""

    def __init__(self, output: BinaryIO, tally: Tally, total: int) -> None:
        from tqdm import tqdm

        self._output, self._tally = output, tally
        interval = 0.2 if sys.stderr.isatty() else 10
        self._bar = tqdm(
            total=total, initial=tally.done, unit="line", mininterval=interval, smoothing=0
        )

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def write(self, line: Line, fields: dict[str, Any]) -> None:
        self._output.write(line.record(fields))
        self._output.flush()
        self._tally.done += 1
        if "error" in fields:
            self._tally.failed += 1
            # An error can quote its line, which must not drive the terminal.
            message = "".join(c if c.isprintable() else " " for c in fields["error"])
            self._bar.write(f"line {line.number}: {message}", file=sys.stderr)
        self._bar.update()
