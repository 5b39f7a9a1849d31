"""Where each slot goes: a counting sort, whose counts the ranks share."""

from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm import faults, layout
from narrowgauge.comm.calls import Call
from narrowgauge.comm.kernels import channels
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.launch import Launch, launch
from narrowgauge.moe.parallel.exchange import Sizes
from narrowgauge.moe.parallel.symmetric.tiles import ROW_BITS

_CHUNK, _RANKS, _OVERFLOW = tl.constexpr(128), tl.constexpr(layout.MAX_RANKS), tl.constexpr(faults.OVERFLOW)
_ROW_BITS = tl.constexpr(ROW_BITS)


@triton.jit
def _own_slots(ids: tl.tensor, slots: tl.tensor, experts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's slots, and their experts or -1."""
    slot = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    expert = tl.load(ids + slot, slot < slots, other=-1)
    return slot, tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)


@triton.jit
def _in_column(table: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return table + expert.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit(do_not_specialize=["ids", "slots", "experts"])
def count_slots(
    ids: tl.tensor, counts: tl.tensor, remaining: tl.tensor, slots: tl.tensor, experts: tl.tensor
) -> None:
    """`counts` is (experts, programs). `remaining` counts a program's slots like this one, from it on."""
    lane = tl.arange(0, _CHUNK)
    for first in range(0, experts, _CHUNK):
        tl.store(_in_column(counts, first + lane), 0, first + lane < experts)
    tl.debug_barrier()
    slot, expert = _own_slots(ids, slots, experts)
    is_alike = (expert[:, None] == expert[None, :]).to(tl.int32)
    tl.store(_in_column(counts, expert), tl.sum(is_alike, 1), expert >= 0)
    tl.store(remaining + slot, tl.sum(tl.where(lane[None, :] >= lane[:, None], is_alike, 0), 1), slot < slots)


@triton.jit
def _slots_before(ends: tl.tensor, expert: tl.tensor, experts: tl.tensor, homes: tl.tensor) -> tl.tensor:
    """How many slots of each of the first `homes` ranks (across) go to experts before these (down)."""
    home, last = tl.arange(0, _RANKS)[None, :], expert[:, None] - 1
    return tl.load(ends + home * experts + last, (home < homes) & (last >= 0) & (last < experts), other=0)


@triton.jit
def _rows_between(
    ends: tl.tensor, first: tl.tensor, end: tl.tensor, experts: tl.tensor, homes: tl.tensor
) -> tl.tensor:
    counts = _slots_before(ends, end, experts, homes) - _slots_before(ends, first, experts, homes)
    return tl.sum(counts.to(tl.int64), 1)


@triton.jit(do_not_specialize=["ids", "slots", "experts", "capacity", "padded_rows"])
def place_slots(
    ids: tl.tensor,
    running: tl.tensor,
    ends: tl.tensor,
    places: tl.tensor,
    offs: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    capacity: tl.tensor,
    padded_rows: tl.tensor,
) -> None:
    """`running` is the running sum of `counts`, and `ends` every rank's last column of it.

    `places` comes holding `remaining`. After any fault, no slot has a place and no expert a row.
    """
    channel, owner = channels.bystander(state, tl.arange(0, channels.LANES)), tl.arange(0, _RANKS)
    rank, size = channel.rank, channel.size
    local, is_sound = experts // size, channels.is_sound(state)
    needed = _rows_between(ends, owner * local, (owner + 1) * local, experts, size)
    fullest = tl.max(tl.where(owner < size, needed * _RANKS + owner, 0), 0)
    overflows = fullest // _RANKS > capacity
    is_first = tl.program_id(0) == 0
    channels.report(channel, is_sound & overflows & is_first, _OVERFLOW, fullest % _RANKS, fullest // _RANKS)
    is_sound &= ~overflows

    slot, expert = _own_slots(ids, slots, experts)
    has_place = is_sound & (expert >= 0)
    first = expert // local * local
    if padded_rows > 0:
        row = ((expert - first) * padded_rows).to(tl.int64)
    else:
        row = _rows_between(ends, first, expert, experts, size)
    row += _rows_between(ends, expert, expert + 1, experts, rank)
    row += tl.load(_in_column(running, expert), has_place) - tl.load(places + slot, has_place)
    row -= tl.load(ends + rank * experts + expert - 1, expert > 0, other=0)
    # Threads that hold a copy of a slot must have read it before one of them writes.
    tl.debug_barrier()
    tl.store(places + slot, tl.where(has_place, expert // local << _ROW_BITS | row, -1), slot < slots)

    for start in range(tl.program_id(0) * _CHUNK, local, tl.num_programs(0) * _CHUNK):
        own = start + tl.arange(0, _CHUNK)
        rows = _rows_between(ends, own * 0 + rank * local, own + rank * local + 1, experts, size)
        tl.store(offs + own, tl.where(is_sound, rows, 0), own < local)


def plan_on_device(transport: Symmetric, expert_ids: Tensor, sizes: Sizes, about: Hashable) -> list[Tensor]:
    """The experts' ends, and each slot's place: its owner above `ROW_BITS` bits of row, or -1."""
    space, ids = transport.workspace, expert_ids.contiguous()
    programs, local = max(ceil_div(ids.numel(), _CHUNK.value), 1), sizes.experts // space.ranks
    shapes = ((sizes.experts, programs), ids.shape, local)
    counts, places, offs = (ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    counted = (ids, counts, places, ids.numel(), sizes.experts)
    launch(ids.device, Launch(count_slots, programs, counted, warps=16))
    counts.view(-1).cumsum_(0)
    ends = transport.dense(counts[:, -1], Call(gather_dim=0, about=about, part_of="moe.dispatch"))
    padded_rows = sizes.capacity // local if sizes.is_padded else 0
    arguments = (ids, counts, ends, places, offs, space.state, ids.numel(), *sizes[:2], padded_rows)
    launch(ids.device, Launch(place_slots, programs, arguments))
    return [offs, places]
