"""The API reference, from the docstrings."""

import dataclasses
import importlib
import inspect
import re

from support.manual import ROOT

PAGE = ROOT / "docs" / "api.md"
MODULES = [
    *("", ".moe", ".optim", ".comm", ".comm.device", ".fused", ".vocab", ".suite"),
    *(f".integrations.{name}" for name in ("transformers", "fsdp", "torchtitan", "megatron")),
]
_HEADING = """# API reference

This page is [made from the docstrings](development.md#test-support).
[Public interface](interface.md) leads from each name to its page.
"""


def signature(function):
    """Without annotations, whose spelling follows Python's version."""
    found = inspect.signature(getattr(function, "fn", function))
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(inspect.Signature([each for each in bare if not each.name.startswith("_")]))


def own_docstring(value):
    """Not a base class's, which follows torch's version, nor the one that a dataclass makes up."""
    text = getattr(value, "fn", value).__doc__ or ""
    return (
        "" if dataclasses.is_dataclass(value) and text.startswith(value.__name__) else inspect.cleandoc(text)
    )


def as_markdown(text):
    """An indented `name: words` becomes an item of a list, and any other indented line is unindented."""
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^    ([\w*, ]+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"^ +", "  ", text, flags=re.M)


def entry(name, value):
    is_called = not inspect.isclass(value) or "__init__" in vars(value)
    yield f"### {name}"
    if is_called:
        yield f"`{name.rpartition('.')[2]}{signature(value)}`"
    yield as_markdown(own_docstring(value))
    for member in vars(value) if inspect.isclass(value) else ():
        method = getattr(value, member, None)
        is_shown = not member.startswith("_") and (inspect.isroutine(method) or isinstance(method, property))
        if is_shown and (text := own_docstring(method)):
            arguments = re.sub(r"self(, )?", "", signature(method)) if inspect.isroutine(method) else ""
            yield f"**`{member}{arguments}`** {as_markdown(text)}"


def paragraphs():
    yield _HEADING.strip()
    for module in (importlib.import_module(f"narrowgauge{name}") for name in MODULES):
        yield f"## {module.__name__}"
        yield as_markdown(own_docstring(module))
        values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        for name, value in values.items():
            if not inspect.ismodule(value) and own_docstring(value):
                yield from entry(f"{module.__name__.removeprefix('narrowgauge.')}.{name}", value)


def render():
    return "\n\n".join(filter(None, paragraphs())) + "\n"
