"""Parsing the manual's shell commands with the options of the programs that they call."""

import itertools
import re
import shlex
import tomllib

import typer
from torch.distributed.run import get_args_parser

from narrowgauge.cli import app
from narrowgauge.train.parallelism import Parallelism
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.settings import Flags
from support.manual import ROOT

_COMMAND = typer.main.get_command(app)


def parse(words):
    """Raise if this would be refused. Returns False for a program that is not ours to check."""
    program, *arguments = itertools.dropwhile(re.compile(r"\w+=").match, words)
    check = _PROGRAMS.get(program.removeprefix(".venv/bin/"))
    if check is not None:
        check(arguments)
    return check is not None


def _narrowgauge(arguments, ranks=1):
    command = _COMMAND
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    # Prose may name a command without what it requires.
    if not arguments:
        return
    options = command.make_context(command.name, list(arguments)).params
    if command.name == "train":
        # It checks these values itself, after parsing.
        flags = Flags(**{name: options[name] for name in Flags.__dataclass_fields__})
        parallelism = Parallelism(Ranks(size=ranks), options["expert_parallel"], options["fsdp_wire"])
        parallelism.check_suits(flags.with_defaults(on_gpu=False))


def _torchrun(arguments):
    options = get_args_parser().parse_args(arguments)
    # torchtitan's options have a test beside its override's.
    script = options.training_script
    assert script in ("narrowgauge", "torchtitan.train", "example.py") or (ROOT / script).is_file()
    assert options.module != options.training_script.endswith(".py")
    if options.training_script == "narrowgauge":
        _narrowgauge(options.training_script_args, int(options.nproc_per_node))


def _make(arguments):
    rules = re.findall(r"^([\w -]+):.*\n((?:\t.*\n)*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    recipes = {target: recipe for targets, recipe in rules for target in targets.split()}
    variables = dict(each.split("=", 1) for each in arguments if "=" in each)
    for target in (each for each in arguments if "=" not in each):
        for command in re.findall(r"\$\(BIN\)/narrowgauge (.*)", recipes[target]):
            _narrowgauge(shlex.split(command.replace("$(ARGS)", variables.get("ARGS", ""))))


def _pip(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"\[(.+?)\]", " ".join(arguments)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"]), f"no extra {extras}"


_PROGRAMS = {"narrowgauge": _narrowgauge, "torchrun": _torchrun, "make": _make, "pip": _pip}
