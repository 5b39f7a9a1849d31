"""`narrowgauge train`."""

from pathlib import Path
from typing import Annotated

import typer

from narrowgauge.cli.extras import require_transformers
from narrowgauge.cli.terminal import outliving_terminal
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import UserError
from narrowgauge.gemm import RECIPES
from narrowgauge.train.parallelism import Parallelism
from narrowgauge.train.presets import PRESETS
from narrowgauge.train.ranks import joining_ranks
from narrowgauge.train.settings import EXPERTS, Flags


def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="Text files in any encoding, plain or as .gz, .xz or .bz2.",
            show_default="Python's standard library",
            readable=False,
        ),
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(help=f"Model size: {', '.join(PRESETS)}.", show_default="small on a GPU, else tiny"),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(help=f"The experts' number format: {', '.join(RECIPES)}.", show_default="fp8"),
    ] = None,
    experts: Annotated[
        str | None,
        typer.Option(
            help=f"Our experts, or transformers' own to compare with: {', '.join(EXPERTS)}.",
            show_default="narrowgauge",
        ),
    ] = None,
    freeze_experts: Annotated[
        bool, typer.Option("--freeze-experts", help="Leave the experts untrained, as a control.")
    ] = False,
    optimizer: Annotated[
        str | None,
        typer.Option(
            help="adamw, muon, or muon_plain: Muon on torch's matmuls, to compare with.", show_default="adamw"
        ),
    ] = None,
    compile: Annotated[bool, typer.Option("--compile", help="Run the model under torch.compile.")] = False,
    steps: Annotated[
        int | None, typer.Option(help="Steps in the whole run.", show_default="by preset")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the weights and batches.", show_default="0")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")
    ] = None,
    expert_parallel: Annotated[
        int, typer.Option(metavar="E", help="Under torchrun: split the experts over E consecutive ranks.")
    ] = 1,
    fsdp_wire: Annotated[
        str | None,
        typer.Option(
            help=f"Under torchrun: the format that FSDP2 sends weights and gradients in: {', '.join(WIRES)}.",
            show_default="none, which sends float32",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The run's folder.", show_default="runs/001, 002, ...", readable=False
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, or the latest under runs/.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
) -> None:
    """Train a Qwen3-MoE language model on the bytes of text files."""
    # First, so that even a bad option is reported once.
    with outliving_terminal(), joining_ranks() as ranks:
        flags = Flags(
            preset=preset,
            recipe=recipe,
            experts=experts,
            freeze_experts=freeze_experts or None,
            steps=steps,
            seed=seed,
            optimizer=optimizer,
            compile=compile or None,
        )
        parallelism = Parallelism(ranks, expert_parallel, fsdp_wire)
        if resume and overwrite:
            raise UserError("--resume continues a run and --overwrite replaces it; give only one")
        if overwrite and out is None:
            raise UserError("--overwrite needs --out, to name the run to replace")
        require_transformers("training")
        # transformers and matplotlib take seconds to import, which no other command should pay.
        from narrowgauge.train.run import resume_run, start_run

        if resume:
            status = resume_run(files or [], flags, out, device, parallelism=parallelism)
        else:
            status = start_run(files or [], flags, out, device, overwrite=overwrite, parallelism=parallelism)
    raise typer.Exit(status)
