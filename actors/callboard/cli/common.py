"""What the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from callboard.errors import CallboardError

ModelOption = Annotated[
    str,
    typer.Option("--model", "-m", help="A name on the Hugging Face hub, a folder or a GGUF file."),
]
DeviceOption = Annotated[
    str | None, typer.Option(help="A torch device.", show_default="a GPU if there is one")
]
DtypeOption = Annotated[
    str | None, typer.Option(help="bfloat16, float16 or float32.", show_default="the checkpoint's")
]
QuantizeOption = Annotated[
    str | None, typer.Option(help="int8 or int4.", show_default="the checkpoint's weights")
]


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
