"""The bars that show a model loading and its kernels compiling."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function of (done, total), which draws a bar only if stderr is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(
        console=_console(), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        task = progress.add_task(escape(label), total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)


@functools.cache
def _console() -> "Console":
    """Bars that are open at once keep to their own lines only if they share it."""
    from rich.console import Console

    return Console(stderr=True)
