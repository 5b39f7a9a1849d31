"""For kernels that compute what they offer their peers, and so always stage it in the slots."""

import dataclasses
import functools
from typing import Any

import triton
import triton.language as tl

from narrowgauge.comm.kernels import rounds, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Pieces
from narrowgauge.comm.symmetric import plans
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import round_up

# With more in a tile, the operands of a few float32 sums would spill.
_MOST_ELEMENTS = 4096


@triton.jit
def make_and_gather(
    channel: Channel,
    operands: tl.tuple,
    MAKE: tl.constexpr,
    plan: Rounds,
    target: Pieces,
    METHOD: tl.constexpr,
) -> Channel:
    """Fill piece r of `target` with the tiles that `MAKE(operands, tile, METHOD)` returns on rank r."""
    for first in range(tl.program_id(0) * plan.length, plan.tiles, tl.num_programs(0) * plan.length):
        end = tl.minimum(first + plan.length, plan.tiles)
        for tile in range(first, end):
            own = rounds.cell(channel, 1, channel.rank, tile - first, METHOD)
            tiles.put(own, target, 0, tile, MAKE(operands, tile, METHOD), METHOD)
        channel = rounds.gather_results(channel, target, first, end, target, tiles.store, METHOD)
    return channel


@functools.cache
def choose_method(ranks: int, item_bytes: int, is_aligned: bool, width: int = 128) -> plans.Method:
    """An all-gather's tiles, but small enough to compute on."""
    method = plans.choose_method(ranks, item_bytes, is_aligned=is_aligned, width=width)
    height = max(min(method.height, _MOST_ELEMENTS // (1 if is_aligned else 2) // width), 1)
    return dataclasses.replace(method, height=height, cell_bytes=round_up(height * width * item_bytes, 128))


def launch(
    transport: Symmetric,
    kernel: triton.KernelInterface,
    arguments: tuple[Any, ...],
    tag: int,
    lines: int,
    method: plans.Method,
    *constants: Any,
) -> None:
    """After `arguments`, the kernel takes the state, the tag, the fields of `Rounds`, and the method."""
    space = transport.workspace
    plan = plans.plan_rounds(method, lines, space.blocks, True)
    arguments += (space.state, tag, plan.tiles, plan.round_length)
    transport.launch_tiles(kernel, plan.programs, arguments, method, *constants)
