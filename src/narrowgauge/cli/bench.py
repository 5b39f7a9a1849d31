"""`narrowgauge bench`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from narrowgauge.cli.extras import require_peft, require_transformers
from narrowgauge.cli.terminal import finishing
from narrowgauge.core.backend import fastest_backend
from narrowgauge.core.errors import UserError

if TYPE_CHECKING:
    from narrowgauge.bench.comm.worlds import World

app = typer.Typer(help="Check results, then time them beside the peers.", no_args_is_help=True)

Rounds = Annotated[int, typer.Option(min=1, help="Alternating rounds, whose median is reported.")]
Peers = Annotated[bool, typer.Option(help="Time other libraries too, where installed.")]
Json = Annotated[Path | None, typer.Option(metavar="FILE", help="Write every figure here.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the results here.")]


@app.command()
def gemm(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="M,N,K,G", help="A shape to time; may be repeated.", show_default="24 shapes"),
    ] = None,
    rounds: Rounds = 3,
    peers: Peers = True,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The grouped GEMM forward and backward, its kernels alone, and its cast."""
    # matplotlib is slow to import, which no other command should pay.
    from narrowgauge.bench.gemm.cases import SHAPES, Shape
    from narrowgauge.bench.gemm.run import run

    shapes = [Shape.parse(text) for text in shape] if shape else SHAPES
    with finishing(json, plot):
        run(shapes, _gpu(), rounds=rounds, with_peers=peers, json=json, plot=plot)


@app.command()
def quant(
    shape: Annotated[str, typer.Option(metavar="M,K", help="The bf16 matrix to cast.")] = "16384,7168",
    rounds: Rounds = 3,
    peers: Peers = True,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The casts to every format, beside a copy."""
    from narrowgauge.bench.quant.run import parse_shape, run

    with finishing(json, plot):
        run(parse_shape(shape), _gpu(), rounds=rounds, with_peers=peers, json=json, plot=plot)


@app.command()
def moe(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="H,I,E,k,T",
            help="A shape to time, or its name; may be repeated.",
            show_default="fine, wide",
        ),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, help="Alternating rounds, whose median is reported. --sweep ignores it.")
    ] = 3,
    compiled: Annotated[bool, typer.Option(help="Time transformers' block under torch.compile too.")] = True,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=8, help="Time expert parallelism instead, on so many streams of one GPU."),
    ] = None,
    hold: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=64, metavar="SMS", help="Also time it while another stream holds so many SMs."
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Time one shape's experts instead, from 1 to 65,536 tokens.")
    ] = False,
    is_sorted: Annotated[
        bool,
        typer.Option("--sorted", help="Time torchtitan's and Megatron's experts instead, and ours in them."),
    ] = False,
    peers: Peers = True,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """A whole MoE block forward and backward, beside transformers' own; under torchrun, across ranks."""
    require_transformers("this benchmark")
    from narrowgauge.bench.moe.cases import SHAPES, Shape
    from narrowgauge.bench.moe.run import run

    shapes = [Shape.parse(text) for text in shape or SHAPES]
    is_parallel = ranks is not None or _is_under_torchrun()
    if sweep + is_sorted + is_parallel + bool(hold) > 1 or (sweep and len(shape or ()) > 1):
        raise UserError("choose one of --hold, --sorted, --ranks or torchrun, and --sweep with one shape")
    with finishing(json, plot):
        if is_sorted:
            from narrowgauge.bench.moe import trainers

            trainers.run(shapes, _gpu(), rounds=rounds, with_compiled=compiled, json=json, plot=plot)
        elif sweep:
            from narrowgauge.bench.moe.sweep import run as run_sweep

            run_sweep(shapes[0], _gpu(), json=json, plot=plot)
        elif is_parallel:
            with _world(ranks or 1) as world:
                from narrowgauge.bench.moe import parallel

                parallel.run(world, shapes, rounds=rounds, json=json, plot=plot)
        else:
            run(
                shapes,
                _gpu(),
                rounds=rounds,
                with_compiled=compiled,
                with_peers=peers,
                held=hold or [],
                json=json,
                plot=plot,
            )


@app.command()
def experts(
    shape: Annotated[
        str, typer.Option(metavar="H,I,E,k,T", help="The shape, or fine or wide. By default gpt-oss-20b's.")
    ] = "2880,2880,32,4,16384",
    rounds: Rounds = 3,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """Each model family's experts beside SwiGLU's, and the host's time when the token count changes."""
    require_transformers("this benchmark")
    from narrowgauge.bench.moe.cases import Shape
    from narrowgauge.bench.moe.experts import run

    with finishing(json, plot):
        run(Shape.parse(shape), _gpu(), rounds=rounds, json=json, plot=plot)


@app.command()
def finetune(
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="layer, qwen3-fp8, qwen3-nvfp4, gpt-oss-20b, gpt-oss-20b-flex, gpt-oss-120b or generate.",
            show_default="all",
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where to write each random checkpoint for a while: up to 66 GB.",
            show_default="the temporary folder",
        ),
    ] = None,
    rounds: Rounds = 3,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """LoRA under PEFT on FP8 and 4-bit checkpoints, beside transformers in bf16: speed and memory."""
    require_transformers("this benchmark")
    require_peft("this benchmark")
    from narrowgauge.bench.finetune.run import CASES, check, run

    check(case or CASES, folder)
    with finishing(json, plot):
        run(case or CASES, _gpu(), rounds=rounds, folder=folder, json=json, plot=plot)


@app.command()
def muon(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[B,]M,N", help="A matrix or stack to time; may be repeated.", show_default="7 shapes"
        ),
    ] = None,
    rounds: Rounds = 3,
    peers: Peers = True,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """`syrk` and five Newton-Schulz steps, beside torch's and Emerging-Optimizers'."""
    from narrowgauge.bench.muon.run import SHAPES, parse_shape, run

    shapes = [parse_shape(text) for text in shape] if shape else SHAPES
    with finishing(json, plot):
        run(shapes, _gpu(), rounds=rounds, with_peers=peers, json=json, plot=plot)


@app.command()
def comm(
    ranks: Annotated[
        int, typer.Option(min=1, max=8, help="Streams of one GPU, when not under torchrun.")
    ] = 8,
    mib: Annotated[int, typer.Option(min=1, max=4096, help="Each rank's input to a collective.")] = 64,
    side: Annotated[int, typer.Option(min=64, max=32768, help="M, N and K of each rank's GEMM.")] = 4096,
    rounds: Rounds = 3,
    json: Json = None,
    plot: Plot = None,
) -> None:
    """The collectives. Under torchrun, beside NCCL and torch's own; otherwise as streams of one GPU."""
    with finishing(json, plot), _world(ranks) as world:
        from narrowgauge.bench.comm.run import run

        run(world, mebibytes=mib, side=side, rounds=rounds, json=json, plot=plot)


def _is_under_torchrun() -> bool:
    return "LOCAL_WORLD_SIZE" in os.environ


@contextlib.contextmanager
def _world(streams: int) -> Iterator["World"]:
    if not _is_under_torchrun():
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    device = _gpu()
    from narrowgauge.bench.comm import worlds

    yield worlds.Torchrun() if _is_under_torchrun() else worlds.OneGpu(streams, device)
    if _is_under_torchrun():
        torch.distributed.destroy_process_group()


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise UserError("benchmarks need an NVIDIA GPU, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    backend, reason = fastest_backend(device)
    if backend == "reference":
        raise UserError(f"benchmarks need the kernels, but {reason}")
    return device
