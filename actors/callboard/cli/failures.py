"""How the commands report errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from callboard.errors import CallboardError


def complain(error: object) -> None:
    typer.echo(f"error: {error}", err=True)


@contextmanager
def errors_as_exit() -> Iterator[None]:
    """Turn an error that callboard raises on purpose into one line and status 1."""
    try:
        yield
    except CallboardError as error:
        complain(error)
        raise typer.Exit(1) from None
