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
from narrowgauge.moe.kernels.sorting import CHUNK, count_by_expert, in_column, own_slots
from narrowgauge.moe.parallel.chunks import token_slices
from narrowgauge.moe.parallel.symmetric.tiles import ROW_BITS
from narrowgauge.moe.routing import Sizes
from narrowgauge.runtime.launch import Launch, launch

_RANKS, _OVERFLOW = tl.constexpr(layout.MAX_RANKS), tl.constexpr(faults.OVERFLOW)
_ROW_BITS = tl.constexpr(ROW_BITS)


@triton.jit
def _slots_before(ends: tl.tensor, expert: tl.tensor, experts: tl.tensor, sources: tl.tensor) -> tl.tensor:
    """How many slots of each of the first `sources` ranks (across) go to experts before these (down)."""
    source, last = tl.arange(0, _RANKS)[None, :], expert[:, None] - 1
    return tl.load(
        ends + source * experts + last, (source < sources) & (last >= 0) & (last < experts), other=0
    )


@triton.jit
def _rows_between(
    ends: tl.tensor, first: tl.tensor, end: tl.tensor, experts: tl.tensor, sources: tl.tensor
) -> tl.tensor:
    counts = _slots_before(ends, end, experts, sources) - _slots_before(ends, first, experts, sources)
    return tl.sum(counts.to(tl.int64), 1)


@triton.jit(do_not_specialize=["ids", "slots", "experts", "capacity", "padded_rows"])
def place_slots(
    ids: tl.tensor,
    running: tl.tensor,
    ends: tl.tensor,
    destinations: tl.tensor,
    offs: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    capacity: tl.tensor,
    padded_rows: tl.tensor,
) -> None:
    """`running` and `destinations` come from `count_by_expert`. `ends` has each rank's last `running` column.

    After any fault, no slot has a destination and no expert a row.
    """
    channel, expert_rank = channels.observer(state, tl.arange(0, channels.LANES)), tl.arange(0, _RANKS)
    rank, size = channel.rank, channel.size
    local, is_sound = experts // size, channels.is_healthy(state)
    needed = _rows_between(ends, expert_rank * local, (expert_rank + 1) * local, experts, size)
    fullest = tl.max(tl.where(expert_rank < size, needed * _RANKS + expert_rank, 0), 0)
    overflows = fullest // _RANKS > capacity
    is_first = tl.program_id(0) == 0
    channels.report(channel, is_sound & overflows & is_first, _OVERFLOW, fullest % _RANKS, fullest // _RANKS)
    is_sound &= ~overflows

    slot, expert = own_slots(ids, slots, experts)
    expert = tl.where(expert < experts, expert, -1)
    is_routed = is_sound & (expert >= 0)
    first = expert // local * local
    if padded_rows > 0:
        row = ((expert - first) * padded_rows).to(tl.int64)
    else:
        row = _rows_between(ends, first, expert, experts, size)
    row += _rows_between(ends, expert, expert + 1, experts, rank)
    row += tl.load(in_column(running, expert), is_routed) - tl.load(destinations + slot, is_routed)
    row -= tl.load(ends + rank * experts + expert - 1, expert > 0, other=0)
    # Threads that hold a copy of a slot must have read it before one of them writes.
    tl.debug_barrier()
    tl.store(destinations + slot, tl.where(is_routed, expert // local << _ROW_BITS | row, -1), slot < slots)

    for start in range(tl.program_id(0) * CHUNK, local, tl.num_programs(0) * CHUNK):
        own = start + tl.arange(0, CHUNK)
        rows = _rows_between(ends, own * 0 + rank * local, own + rank * local + 1, experts, size)
        tl.store(offs + own, tl.where(is_sound, rows, 0), own < local)


def plan_on_device(transport: Symmetric, expert_ids: Tensor, sizes: Sizes, about: Hashable) -> list[Tensor]:
    """The experts' ends, and each slot's destination: `expert_rank << ROW_BITS | row`, or -1."""
    ids = expert_ids.contiguous()
    running, destinations = count_by_expert(ids, sizes.experts)
    offs = ids.new_empty(sizes.experts // transport.workspace.ranks, dtype=torch.int32)
    ends = transport.dense(running[:-1, -1], Call(gather_dim=0, about=about, part_of="moe.dispatch"))
    _place(transport, sizes, ids, running, ends, destinations, offs)
    return [offs, destinations]


def plan_chunks_on_device(
    transport: Symmetric, expert_ids: Tensor, sizes: Sizes, about: Hashable, chunks: int
) -> list[Tensor]:
    """The same, with a row of ends for each chunk. Their counts cross together."""
    runs = [expert_ids[tokens].contiguous() for tokens in token_slices(expert_ids.shape[0], chunks)]
    running, destinations = zip(*(count_by_expert(ids, sizes.experts) for ids in runs), strict=True)
    offs = expert_ids.new_empty((chunks, sizes.experts // transport.workspace.ranks), dtype=torch.int32)
    own_ends = torch.stack([each[:-1, -1] for each in running])
    ends = transport.dense(own_ends, Call(gather_dim=1, about=about, part_of="moe.dispatch"))
    for tensors in zip(runs, running, ends, destinations, offs, strict=True):
        _place(transport, sizes, *tensors)
    return [offs, torch.cat(destinations)]


def _place(
    transport: Symmetric,
    sizes: Sizes,
    ids: Tensor,
    running: Tensor,
    ends: Tensor,
    destinations: Tensor,
    offs: Tensor,
) -> None:
    space = transport.workspace
    padded_rows = sizes.capacity // (sizes.experts // space.ranks) if sizes.is_padded else 0
    arguments = (ids, running, ends, destinations, offs, space.state, ids.numel(), *sizes[:2], padded_rows)
    launch(ids.device, Launch(place_slots, running.shape[1], arguments))
