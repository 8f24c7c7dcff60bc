"""The `callboard` command."""

import typer

from callboard.cli import batch, serve, talk

app = typer.Typer(
    help="Run language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(talk.generate)
app.command()(talk.chat)
app.command()(batch.batch)
app.command()(serve.serve)
