"""The `narrowgauge` command. Each subcommand has its own module."""

import sys

import typer

from narrowgauge.cli import train
from narrowgauge.core.errors import UserError

app = typer.Typer(
    help="Train mixture-of-experts models in narrow number formats.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)


@app.callback()
def _commands() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="narrowgauge")
    except UserError as error:
        # A file name may hold newlines or terminal escapes; show them instead of obeying them.
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
        print(f"error: {line}", file=sys.stderr)
        sys.exit(1)
