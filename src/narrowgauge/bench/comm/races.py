"""What is timed, and what it must give. In each race, the first contender is the baseline."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge import comm, fused
from narrowgauge.bench.comm import peers
from narrowgauge.bench.comm.worlds import OneGpu, Work, World
from narrowgauge.comm.control import member_of
from narrowgauge.core.backend import choose_backend
from narrowgauge.fused import heuristics
from narrowgauge.gemm import linear
from narrowgauge.gemm.tiles import hopper_tiles
from narrowgauge.runtime.launch import Launch, launch

WIDTH = 4096
_SMALL_ELEMENTS = 2**13
_WIRES = {
    "all_reduce": ("int8", "fp8"),
    "reduce_scatter": ("fp8",),
    "all_gather": ("fp8",),
    "all_to_all_v": ("mxfp8",),
}


class Race(NamedTuple):
    name: str
    works: dict[str, Work]
    exact: Callable[[int], Tensor]  # for a rank
    unchecked: tuple[str, ...] = ()  # contenders that do only the local part of the work
    input_bytes: int | None = None  # that this process's ranks read, if the race is for bandwidth
    output_bytes: int | None = None  # unless all of each result counts
    repeats: int = 8


class Data:
    """Each process knows every rank's input."""

    def __init__(self, world: World, *shape: int, seed: int = 0) -> None:
        generator = torch.Generator(world.device).manual_seed(seed)
        self.all = torch.randn(
            world.size, *shape, generator=generator, dtype=torch.bfloat16, device=world.device
        )
        self._world = world

    def ordinary(self, group: Any) -> Tensor:
        return self.all[group.rank()]

    def symmetric(self) -> Work:
        copies = {
            group.rank(): comm.empty(self.all.shape[1:], dtype=self.all.dtype, group=group)
            for group in self._world.groups
        }
        torch.cuda.synchronize()
        for rank, copy in copies.items():
            copy.copy_(self.all[rank])
        return lambda group: copies[group.rank()]


def copy(world: World, rows: int) -> Race:
    x = Data(world, rows, WIDTH)
    return Race(
        "copy",
        {"torch": lambda group: x.ordinary(group).clone()},
        lambda rank: x.all[rank],
        input_bytes=x.all[0].nbytes * len(world.groups),
    )


def collectives(world: World, rows: int) -> Iterator[Race]:
    x, share = Data(world, rows, WIDTH), rows // world.size
    splits, symmetric = x.all.new_full((world.size,), share, dtype=torch.int64), x.symmetric()

    def ragged(x: Tensor, **options: Any) -> Tensor:
        return comm.all_to_all_v(x, splits, capacity=rows, **options)[0]

    def sent_to(rank: int) -> Tensor:
        return x.all[:, rank * share : (rank + 1) * share]

    exact: dict[str, Callable[[int], Tensor]] = {
        "all_reduce": lambda rank: x.all.sum(0),
        "reduce_scatter": lambda rank: sent_to(rank).sum(0),
        "all_gather": lambda rank: x.all.flatten(0, 1),
        "all_to_all": lambda rank: sent_to(rank).flatten(0, 1),
        "all_to_all_v": lambda rank: sent_to(rank).flatten(0, 1),
        "broadcast": lambda rank: x.all[0],
    }
    for name, result in exact.items():
        function = ragged if name == "all_to_all_v" else getattr(comm, name)
        works = {} if isinstance(world, OneGpu) else peers.collective(name, x.ordinary(world.groups[0]))
        works |= {"symmetric": _bind(function, symmetric), "staged": _bind(function, x.ordinary)}
        works |= {wire: _bind(function, x.ordinary, wire=wire) for wire in _WIRES.get(name, ())}
        if name == "all_gather":
            works["copy engine"] = lambda group: comm.start_all_gather(symmetric(group), group=group).wait()
        # Only the source's input is read in a broadcast.
        read = x.all[0].nbytes * (1 if name == "broadcast" else len(world.groups))
        yield Race(name, works, result, input_bytes=read, repeats=4 if name == "all_gather" else 8)
    weight, residual = x.all[0, 0], Data(world, rows, WIDTH, seed=1).all[0].clone()

    def norm(summed: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(summed + residual, [WIDTH], weight, 1e-5)

    works = {
        "all_reduce, then torch": lambda group: norm(comm.all_reduce(symmetric(group), group=group)),
        "fused": lambda group: fused.all_reduce_rms_norm(
            symmetric(group), weight, residual=residual, group=group
        )[0],
    }
    yield Race("all_reduce_rms_norm", works, lambda rank: norm(x.all.sum(0)))


def latency(world: World) -> Race:
    x = Data(world, _SMALL_ELEMENTS)
    symmetric = x.symmetric()
    works = {} if isinstance(world, OneGpu) else peers.collective("all_reduce", x.ordinary(world.groups[0]))
    works |= {
        "symmetric": _bind(comm.all_reduce, symmetric),
        "staged": _bind(comm.all_reduce, x.ordinary),
    }
    return Race("all_reduce, 16 KiB", works, lambda rank: x.all.sum(0), repeats=50)


def fused_gemms(world: World, side: int) -> Iterator[Race]:
    a, b, share = Data(world, side, side), Data(world, side, side, seed=1), side // world.size
    alone: dict[str, Work] = {
        "cuBLAS alone": lambda group: a.ordinary(group) @ b.ordinary(group),
        "ours alone": lambda group: linear(a.ordinary(group), b.ordinary(group).T, recipe="bf16"),
    }
    if isinstance(world, OneGpu) and choose_backend(world.device) == "hopper":
        alone["ours alone, on the rank's SMs"] = lambda group: _on_own_sms(
            a.ordinary(group), b.ordinary(group), group
        )
    total = sum(left.float() @ right.float() for left, right in zip(a.all, b.all, strict=True))
    exact: dict[str, Callable[[int], Tensor]] = {
        "all_gather_matmul": lambda rank: a.all[:, :share].flatten(0, 1) @ b.all[rank],
        "matmul_reduce_scatter": lambda rank: torch.as_tensor(total)[rank * share : (rank + 1) * share],
        "matmul_all_reduce": lambda rank: torch.as_tensor(total),
    }

    def shard(group: Any) -> Tensor:
        return a.ordinary(group)[:share]

    for name, result in exact.items():
        left = shard if name == "all_gather_matmul" else a.ordinary
        works = alone | ({} if isinstance(world, OneGpu) else peers.fused_gemm(name, left, b.ordinary))
        yield Race(
            name, works | {"fused": _bind(getattr(fused, name), left, b.ordinary)}, result, tuple(alone)
        )
    works = {
        "fp8 alone": lambda group: linear(a.ordinary(group), b.ordinary(group).T, recipe="fp8"),
        "fp8 fused": _bind(fused.all_gather_matmul, shard, b.ordinary, recipe="fp8"),
    }
    yield Race("all_gather_matmul, fp8", works, exact["all_gather_matmul"], ("fp8 alone",))


def _bind(function: Callable[..., Tensor], *inputs: Work, **options: Any) -> Work:
    call = functools.partial(function, **options)
    return lambda group: call(*(tensor(group) for tensor in inputs), group=group)


def _on_own_sms(a: Tensor, b: Tensor, group: Any) -> Tensor:
    """The plain kernel, with no more blocks than a fused GEMM may have."""
    from narrowgauge.gemm.hopper import launchers

    out, blocks, side = torch.empty_like(a), member_of(group).workspaces()[0].blocks, len(a)
    tensors = (*launchers.bf16_operands(a, b), launchers.ragged(out, side, side, 64, 128))
    arguments = (*tensors, side, *[None] * 9, 1, side, side)
    constants = (hopper_tiles(out.itemsize).stages, heuristics.group_m(blocks), False)
    call = Launch(
        launchers.hopper_bf16_gemm, blocks, arguments, constants, registers=launchers.LAUNCH_REGISTERS
    )
    launch(a.device, call)
    return out
