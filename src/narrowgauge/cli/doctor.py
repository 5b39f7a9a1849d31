"""`narrowgauge doctor`."""

from typing import Annotated

import torch
import typer

from narrowgauge.comm.symmetric.topology import find_obstacle_here
from narrowgauge.core.backend import capability, fastest_backend
from narrowgauge.core.environment import device_name, has_torchrun_peers, versions
from narrowgauge.core.errors import UserError, printable
from narrowgauge.doctor.run import check_ranks
from narrowgauge.gemm import RECIPES, blackwell, grouped_mm
from narrowgauge.runtime.compat.audit import audit
from narrowgauge.runtime.compat.versions import TESTED

_LONGEST_TIMEOUT = 86400


def doctor(
    timeout: Annotated[
        float, typer.Option(help="Under torchrun, the seconds that one check may take.")
    ] = 120,
) -> None:
    """Check the versions, try each device's back end, and say if a group would get symmetric memory.

    Under torchrun, check the collectives and the expert-parallel layer on its ranks instead.
    """
    if not 1 <= timeout <= _LONGEST_TIMEOUT:
        raise UserError(f"--timeout must be from 1 to {_LONGEST_TIMEOUT} seconds; got {timeout:g}")
    if has_torchrun_peers():
        raise typer.Exit(check_ranks(timeout))
    print("  ".join(f"{name} {version}" for name, version in versions().items()))
    for note in _version_notes():
        print(note)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        print("No GPU:", "torch sees none." if torch.version.cuda else "this torch was built without CUDA.")
    failed = False
    for device in [*(torch.device("cuda", index) for index in range(gpus)), torch.device("cpu")]:
        print(f"\n{device}: {device_name(device)}")
        for operation, backend, reason in _paths(device):
            print(f"  {operation:<40}{backend:<11}{reason}")
        for recipe in RECIPES:
            problem = _try(device, recipe)
            print(f"  {f'check of {recipe}, forward and backward':<40}{printable(problem or 'passed')}")
            failed |= problem is not None
    print(f"\nA group of {_describe_group(gpus)}")
    raise typer.Exit(1 if failed else 0)


def _version_notes() -> list[str]:
    notes = [
        f"{name} {version} is outside the tested range, {TESTED[name]}."
        for name, version in versions().items()
        if name in TESTED and version not in TESTED[name]
    ]
    return notes + [f"Note: {missing}." for missing in audit()]


def _describe_group(gpus: int) -> str:
    if not gpus:
        return "ranks here would not get symmetric memory, because there is no GPU."
    devices = [torch.device("cuda", index) for index in range(gpus)]
    slow = [choice.reason for choice in map(fastest_backend, devices) if choice.backend == "reference"]
    obstacle = slow[0] if slow else find_obstacle_here(devices)
    ranks = f"{gpus} ranks, one on each GPU," if gpus > 1 else "ranks like this one"
    if obstacle is not None:
        return f"{ranks} would not get symmetric memory, because {printable(obstacle)}."
    return f"{ranks} would get symmetric memory{'' if gpus > 1 else ', if NVLink joins their GPUs'}."


def _paths(device: torch.device) -> list[tuple[str, str, str]]:
    backend, reason = fastest_backend(device)
    if backend == "triton" and capability(device) < 89:
        reason += "; it has no FP8 tensor cores, so fp8 saves memory but not time"
    paths = [
        (name, backend, reason)
        for name in (
            "quantize",
            "grouped_mm, linear",
            "scaled_grouped_mm",
            "moe.experts, moe.MoE",
            "syrk, optim.Muon",
        )
    ]
    if backend == "hopper":
        paths.append(("vocab", "triton", "its kernels have no GEMMs for Gluon to speed up"))
    else:
        paths.append(("vocab", backend, reason))
    if backend == "reference":
        paths.append(("comm, fused", "torch", "torch.distributed's collectives"))
    else:
        paths.append(("comm, fused", backend, "for up to 8 ranks joined by NVLink; else torch.distributed"))
    if blackwell.is_available(device, backend):
        paths.append(("MX and NVFP4 products", "torch", "its own grouped GEMM takes our casts; never tested"))
    elif backend != "reference":
        paths.append(
            ("MX and NVFP4 products", backend, "in bf16, but for the mxfp8 recipe, which folds to FP8")
        )
    if backend == "hopper":
        paths += [
            ("casts of rows not aligned to 16", "triton", "the Gluon cast copies 16 bytes at a time"),
            (
                "scaled_grouped_mm, fp8_1x128 weights",
                "triton",
                "the Gluon GEMM takes square blocks of weights",
            ),
        ]
    return paths


def _try(device: torch.device, recipe: str) -> str | None:
    """What went wrong, if anything. With ones for inputs, every result is a count that we know."""
    try:
        x = torch.ones(200, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        w = torch.ones(2, 256, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        out = grouped_mm(x, w.mT, torch.tensor([100, 200], dtype=torch.int32, device=device), recipe=recipe)
        results = (out, *torch.autograd.grad(out, (x, w), torch.ones_like(out)))
        right = all((result == count).all() for result, count in zip(results, (128, 256, 100), strict=True))
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}"
    return None if right else "FAILED: wrong result"
