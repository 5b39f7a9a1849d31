"""The `narrowgauge` command. Each subcommand has its own module."""

import sys
from typing import Annotated

import typer

import narrowgauge
from narrowgauge.cli import bench, doctor, export, suite, train
from narrowgauge.cli.terminal import outliving_terminal
from narrowgauge.core.errors import UserError, printable

app = typer.Typer(
    help="Train mixture-of-experts models in narrow number formats.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command()(export.export)
app.add_typer(bench.app, name="bench")
app.add_typer(suite.app, name="suite")
app.command()(doctor.doctor)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"narrowgauge {narrowgauge.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None: ...


def main() -> None:
    try:
        app(prog_name="narrowgauge")
    except UserError as error:
        with outliving_terminal():
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
