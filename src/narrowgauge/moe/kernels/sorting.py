"""A stable counting sort of the slots by expert. Slots without one count as one more expert, the last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.moe.kernels import Order, reference
from narrowgauge.runtime.launch import Launch, launch

CHUNK = tl.constexpr(128)  # a count within one must fit a byte
# Each chunk of slots has a count for every expert. At this many, that is 64 bytes for each slot.
_MAX_EXPERTS = 2048
_SCAN_WIDTH, _MAX_SCANNERS = tl.constexpr(8192), 64


@triton.jit
def own_slots(ids: tl.tensor, slots: tl.tensor, experts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's slots and their experts. Spare lanes count into the tail in both tables, and cancel."""
    slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + slot, slot < slots, other=-1)
    return slot, tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit
def in_column(table: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return table + expert.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)


@triton.jit(do_not_specialize=["ids", "slots", "experts"])
def count_slots(
    ids: tl.tensor, counts: tl.tensor, remaining: tl.tensor, slots: tl.tensor, experts: tl.tensor
) -> None:
    lane = tl.arange(0, CHUNK)
    for first in range(0, experts + 1, CHUNK):
        tl.store(in_column(counts, first + lane), 0, first + lane <= experts)
    tl.debug_barrier()
    slot, expert = own_slots(ids, slots, experts)
    # Both counts in one sum, down the columns, which needs no exchange between threads.
    worth = tl.where(lane[:, None] >= lane[None, :], 0x101, 0x100)
    both = tl.sum(tl.where(expert[:, None] == expert[None, :], worth, 0), 0)
    tl.store(in_column(counts, expert), both >> 8)
    tl.store(remaining + slot, both & 0xFF, slot < slots)


@triton.jit(do_not_specialize=["size", "steps"])
def accumulate_counts(counts: tl.tensor, running: tl.tensor, size: tl.tensor, steps: tl.tensor) -> None:
    """No program waits for another: each adds up for itself all that comes before its own steps."""
    lane, first = tl.arange(0, _SCAN_WIDTH), tl.program_id(0).to(tl.int64) * steps * _SCAN_WIDTH
    earlier = tl.zeros([_SCAN_WIDTH], tl.int32)
    for start in range(0, first, _SCAN_WIDTH):
        earlier += tl.load(counts + start + lane)
    total = tl.sum(earlier)
    for start in range(first, first + steps * _SCAN_WIDTH, _SCAN_WIDTH):
        values = tl.load(counts + start + lane, start + lane < size, other=0)
        tl.store(running + start + lane, total + tl.cumsum(values), start + lane < size)
        total += tl.sum(values)


@triton.jit(do_not_specialize=["ids", "slots", "slots_per_token", "experts"])
def order_slots(
    ids: tl.tensor,
    running: tl.tensor,
    remaining: tl.tensor,
    offs: tl.tensor,
    row_of_slot: tl.tensor,
    token_of_row: tl.tensor,
    slot_of_row: tl.tensor,
    slots: tl.tensor,
    slots_per_token: tl.tensor,
    experts: tl.tensor,
) -> None:
    slot, expert = own_slots(ids, slots, experts)
    exists, programs = slot < slots, tl.num_programs(0)
    row = tl.load(in_column(running, expert)) - tl.load(remaining + slot, exists)
    tl.store(slot_of_row + row, slot, exists)
    tl.store(token_of_row + row, slot // slots_per_token, exists)
    tl.store(row_of_slot + slot, row, exists)
    for first in range(tl.program_id(0) * CHUNK, experts, programs * CHUNK):
        own = first + tl.arange(0, CHUNK)
        end = tl.load(running + (own + 1).to(tl.int64) * programs - 1, own < experts)
        tl.store(offs + own, end, own < experts)


@triton.jit(do_not_specialize=["by_slot", "down", "across", "slots", "slots_per_token", "experts"])
def move_weights(
    by_slot: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    by_row: tl.tensor,
    row_of_slot: tl.tensor,
    offs: tl.tensor,
    slots: tl.tensor,
    slots_per_token: tl.tensor,
    experts: tl.tensor,
    TO_ROWS: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    by_slot += (slot // slots_per_token).to(tl.int64) * down + (slot % slots_per_token).to(tl.int64) * across
    row = tl.load(row_of_slot + slot, slot < slots)
    has_expert = (slot < slots) & (row < tl.load(offs + experts - 1, experts > 0, other=0))
    if TO_ROWS:
        tl.store(by_row + row, tl.load(by_slot, has_expert, other=0.0).to(tl.float32), slot < slots)
    else:
        tl.store(
            by_slot, tl.load(by_row + row, has_expert, other=0.0).to(by_slot.dtype.element_ty), slot < slots
        )


def count_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For dense ids, two tables whose difference is a slot's row.

    The first, (experts + 1, chunks), is the running sum of each chunk's slots for each expert. The second
    counts the slots like each one, from it to the end of its chunk.
    """
    chunks = max(ceil_div(ids.numel(), CHUNK.value), 1)
    counts, remaining = (ids.new_empty(s, dtype=torch.int32) for s in ((experts + 1, chunks), ids.shape))
    launch(ids.device, Launch(count_slots, chunks, (ids, counts, remaining, ids.numel(), experts)))
    running, size = counts.new_empty(counts.shape), counts.numel()
    steps = ceil_div(size, _SCAN_WIDTH.value * _MAX_SCANNERS)
    programs = ceil_div(size, _SCAN_WIDTH.value * steps)
    launch(ids.device, Launch(accumulate_counts, programs, (counts, running, size, steps), warps=16))
    return running, remaining


def sort_slots(expert_ids: Tensor, out: Order) -> None:
    if (experts := out.offs.shape[0]) > _MAX_EXPERTS:
        reference.sort_slots(expert_ids, out)
        return
    ids = expert_ids.contiguous()
    running, remaining = count_by_expert(ids, experts)
    arguments = (ids, running, remaining, *out, ids.numel(), max(ids.shape[1], 1), experts)
    launch(ids.device, Launch(order_slots, running.shape[1], arguments))


def sort_weights(weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
    _move_weights(weights, out, row_of_slot, offs, to_rows=True)


def unsort_weights(row_weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
    _move_weights(out, row_weights, row_of_slot, offs, to_rows=False)


def _move_weights(
    by_slot: Tensor, by_row: Tensor, row_of_slot: Tensor, offs: Tensor, *, to_rows: bool
) -> None:
    slots = by_slot.numel()
    arguments = (
        by_slot,
        *by_slot.stride(),
        by_row,
        row_of_slot,
        offs,
        slots,
        by_slot.shape[1],
        offs.shape[0],
    )
    launch(offs.device, Launch(move_weights, ceil_div(slots, CHUNK.value), arguments, (to_rows,)))
