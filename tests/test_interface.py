"""The public interface, as `interface.txt` pins it. A released line may gain keywords, and nothing else.

To write the file again, run this one.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from narrowgauge.cli import app

PINNED = Path(__file__).with_name("interface.txt")
MODULES = [
    *("", ".comm", ".comm.device", ".fused", ".moe", ".optim", ".suite", ".vocab"),
    *(
        ".integrations.fsdp",
        ".integrations.megatron",
        ".integrations.torchtitan",
        ".integrations.transformers",
    ),
]


def signature(function):
    """Without annotations, whose spelling follows Python's version."""
    found = inspect.signature(getattr(function, "fn", function))
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if not each.name.startswith("_")]))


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
    for module in (importlib.import_module(f"narrowgauge{name}") for name in MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe(
        "narrowgauge.train.plot.plot_runs", importlib.import_module("narrowgauge.train.plot").plot_runs
    )
    yield from describe_command("narrowgauge", typer.main.get_command(app))


def test_the_public_names_signatures_and_options_are_the_pinned_ones():
    pytest.importorskip("torchtitan", reason="needs torchtitan 0.3.0")
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
