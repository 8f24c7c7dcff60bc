"""`callboard generate` and `callboard chat`.

The terminal has the main thread, where `input` and Ctrl-C work as usual, and the runtime has a
thread behind a portal.
"""

import contextlib
import queue
import re
import sys
from collections.abc import Iterator
from typing import Annotated

import attrs
import typer
from anyio.from_thread import BlockingPortal, start_blocking_portal

import callboard
from callboard.cli.failures import complain, errors_as_exit
from callboard.cli.flags import ModelFlags

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@attrs.frozen
class AnswerFlags:
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy.", show_default="the model's")
    ] = None
    max_tokens: Annotated[
        int | None, typer.Option(help="The most in an answer.", show_default="no limit")
    ] = None
    seed: Annotated[
        int | None, typer.Option(help="Makes a run repeatable.", show_default="random")
    ] = None
    system: Annotated[str | None, typer.Option(help="A system message.")] = None

    def options(self) -> callboard.Options:
        return {"temperature": self.temperature, "max_tokens": self.max_tokens}


def generate(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from stdin.")],
    loading: ModelFlags,
    answer: AnswerFlags,
) -> None:
    """Answer one prompt, through the model's chat template if it has one."""
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    with errors_as_exit():
        if not prompt:
            raise callboard.InvalidRequest("the prompt is empty")
        with _open(loading) as (portal, runtime):
            opening = (
                [] if answer.system is None else [{"role": "system", "content": answer.system}]
            )
            as_chat = runtime.model.info.has_chat_template or opening
            request = runtime.stream(
                [*opening, {"role": "user", "content": prompt}] if as_chat else prompt,
                **answer.options() | {"seed": answer.seed},
            )
            _print_answer(portal, request)


def chat(loading: ModelFlags, answer: AnswerFlags) -> None:
    """Talk with a model. Ctrl-C stops an answer, /reset starts over, and Ctrl-D leaves."""
    with errors_as_exit(), _open(loading) as (portal, runtime):
        if not runtime.model.info.has_chat_template:
            raise callboard.ModelError(
                f"{loading.model} has no chat template; use `callboard generate`"
            )
        session = portal.call(lambda: runtime.session(system=answer.system, seed=answer.seed))
        for line in _read_lines():
            try:
                if line == "/reset":
                    portal.call(session.reset)
                else:
                    _print_answer(portal, session.stream(line, **answer.options()))
            except KeyboardInterrupt:
                typer.echo("[stopped, and left out of the conversation]", err=True)
            except (callboard.InvalidRequest, callboard.Aborted) as error:
                complain(error)


@contextlib.contextmanager
def _open(loading: ModelFlags) -> Iterator[tuple[BlockingPortal, callboard.Runtime]]:
    loaded = loading.load()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(callboard.open_runtime(loaded)) as runtime,
    ):
        yield portal, runtime


def _read_lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        import readline  # noqa: F401  It gives `input` editing and history.

        typer.echo("Ctrl-C stops an answer, /reset starts over, and Ctrl-D leaves.", err=True)
    while True:
        try:
            if line := input("> " if interactive else "").strip():
                yield line
        except KeyboardInterrupt:
            typer.echo(err=True)
        except EOFError:
            return


def _print_answer(portal: BlockingPortal, request: callboard.Request) -> None:
    """Stream the answer to stdout and any reasoning to stderr. Ctrl-C cancels it, and is raised."""
    deltas: queue.SimpleQueue[callboard.Delta | None] = queue.SimpleQueue()

    async def read() -> None:
        async with request:
            async for event in request:
                if isinstance(event, callboard.Delta):
                    deltas.put(event)

    reader = portal.start_task_soon(read)
    reader.add_done_callback(lambda _: deltas.put(None))
    begun = False
    try:
        while delta := deltas.get():
            begun = True
            _write(delta.reasoning, err=True)
            _write(delta.text, err=False)
        reader.result()
    finally:
        reader.cancel()
        if begun:
            print(flush=True)


def _write(text: str, err: bool) -> None:
    stream = sys.stderr if err else sys.stdout
    # A model's text must not drive the terminal.
    stream.write(_TERMINAL_CONTROLS.sub("", text) if stream.isatty() else text)
    stream.flush()
