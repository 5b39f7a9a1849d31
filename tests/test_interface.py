"""The public interface, as `interface.txt` pins it. A released line may gain keywords, and nothing else.

To write the file again, and the API reference, run this one.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from narrowgauge.cli import app
from support import api_reference
from support.api_reference import MODULES, signature

PINNED = Path(__file__).with_name("interface.txt")


def describe(name, value):
    if inspect.ismodule(value):
        yield name
    elif not inspect.isclass(value):
        yield name + signature(value)
    else:
        yield name + (signature(value) if "__init__" in vars(value) else "")
        fields = (
            {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
        )
        for member in sorted({*vars(value), *fields}):
            if not member.startswith("_"):
                method = getattr(value, member, None)
                yield f"{name}.{member}" + (signature(method) if inspect.isroutine(method) else "")


def describe_command(words, command):
    for name, each in sorted(getattr(command, "commands", {}).items()):
        yield from describe_command(f"{words} {name}", each)
    for parameter in command.params:
        yield f"{words} {'/'.join([*parameter.opts, *parameter.secondary_opts])}"


def interface():
    for module in (
        importlib.import_module(f"narrowgauge{name}")
        for name in sorted(MODULES, key=lambda name: ("integrations" in name, name))
    ):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe(
        "narrowgauge.train.plot.plot_runs", importlib.import_module("narrowgauge.train.plot").plot_runs
    )
    yield from describe_command("narrowgauge", typer.main.get_command(app))


def test_the_public_names_signatures_and_options_are_the_pinned_ones():
    pytest.importorskip("torchtitan", reason="needs torchtitan 0.3.0")
    assert list(interface()) == PINNED.read_text().splitlines()


def test_the_api_reference_is_current():
    pytest.importorskip("torchtitan", reason="needs torchtitan 0.3.0")
    assert api_reference.PAGE.read_text() == api_reference.render()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
    api_reference.PAGE.write_text(api_reference.render())
