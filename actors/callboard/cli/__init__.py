"""The `callboard` command."""

import typer

from callboard.cli import batch, serve, talk
from callboard.cli.flags import with_groups_spread

app = typer.Typer(
    help="Run language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in talk.generate, talk.chat, batch.batch, serve.serve:
    app.command()(with_groups_spread(command))
