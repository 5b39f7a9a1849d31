"""The cross-rank barrier, its timeout, and fault reporting. `comm/layout.py` explains the memory.

A spin loop exits only on words that one atomic read for the whole block. A timeout merely reports a fault,
which the next iteration then sees, so warps cannot diverge. Gluon kernels call these functions too, and pass
`lanes` in a layout of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda

from narrowgauge.comm import calls, faults, layout

_RANK, _SIZE, _TIMEOUT = map(tl.constexpr, (layout.RANK, layout.SIZE, layout.TIMEOUT))
_MIRROR, _FAULT, _OFFSETS = map(tl.constexpr, (layout.MIRROR, layout.FAULT, layout.OFFSETS))
_HEADER, _SIGNAL_PAD, _BUFFERS = map(tl.constexpr, (layout.HEADER, layout.SIGNAL_PAD, layout.BUFFERS))
_ARRIVALS, _SIGNALS = map(tl.constexpr, (layout.ARRIVALS, layout.SIGNALS))
_TAKEN, _STEP = map(tl.constexpr, (layout.TAKEN, layout.STEP))
_LATE, _OVERLAP, _MISMATCH = map(tl.constexpr, (faults.TIMEOUT, faults.OVERLAP, faults.MISMATCH))
_STARVED = tl.constexpr(faults.STARVED)
_KIND_SHIFT, _RANK_SHIFT = map(tl.constexpr, (faults.KIND_SHIFT, faults.RANK_SHIFT))
_BUFFER_BYTES = tl.constexpr(layout.BUFFER_BYTES)
HASH_MASK = tl.constexpr(2**calls.HASH_BITS - 1)
# An arrival flag is `tag << 16 | step`. Equality suffices, as no rank gets two steps ahead.
_STEP_MASK, _LABEL_SHIFT = tl.constexpr(0xFFFF), tl.constexpr(16 + calls.HASH_BITS)
_FAULT_LANE = tl.constexpr(layout.MAX_RANKS)
LANES = tl.constexpr(16)


class Channel(NamedTuple):
    rank: tl.tensor
    size: tl.tensor
    state: tl.tensor
    tag: tl.tensor
    step: tl.tensor
    lanes: tl.tensor  # one for each rank, and one for the fault word
    offsets: tl.tensor  # from this rank's workspace to each lane's


@triton.jit
def begin(state: tl.tensor, tag: tl.tensor) -> Channel:
    return begin_with(state, tag, tl.arange(0, LANES))


@triton.jit
def begin_with(state: tl.tensor, tag: tl.tensor, lanes: tl.tensor) -> Channel:
    rank, size, _, _, _, _, offsets = observer(state, lanes)
    step = tl.atomic_xchg(_signal_pad(state) + _STEP, -1, sem="relaxed")
    channel = Channel(rank, size, state, tl.cast(tag, tl.int64), tl.maximum(step, 0), lanes, offsets)
    report(channel, step < 0, _OVERLAP, rank, 0)
    return channel


@triton.jit
def observer(state: tl.tensor, lanes: tl.tensor) -> Channel:
    """A channel that can only report faults, for a kernel that never waits and so may have any grid."""
    rank, size = tl.load(state + _RANK).to(tl.int32), tl.load(state + _SIZE).to(tl.int32)
    return Channel(rank, size, state, rank * 0, rank * 0, lanes, tl.load(state + _OFFSETS + lanes))


@triton.jit
def peek(state: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state, rank and step, for warps that write the buffers but leave the barriers to others."""
    return state, tl.load(state + _RANK).to(tl.int32), tl.load(_signal_pad(state) + _STEP)


@triton.jit
def end(channel: Channel) -> tl.tensor:
    """Whether there was no fault. A rank reports one before it stops waiting, so no bad read is missed."""
    tl.debug_barrier()
    tl.store(_signal_pad(channel.state) + _STEP, channel.step)
    fault = _read_fault(channel.state)
    tl.store(channel.state + tl.load(channel.state + _MIRROR), fault, fault > 0)
    return fault <= 0


@triton.jit
def has_fault(state: tl.tensor) -> tl.tensor:
    return _read_fault(state) > 0


@triton.jit
def is_healthy(state: tl.tensor) -> tl.tensor:
    """No fault, and no warm-up run either, whose negative fault word ends every wait."""
    return _read_fault(state) == 0


@triton.jit
def report(
    channel: Channel, happened: tl.tensor, kind: tl.tensor, rank: tl.tensor, detail: tl.tensor
) -> None:
    """Set every rank's fault word. Acquire semantics make it land before this block's later writes."""
    word = tl.cast(kind, tl.int64) << _KIND_SHIFT | tl.cast(rank, tl.int64) << _RANK_SHIFT | detail
    targets = channel.state + _FAULT + channel.offsets
    tl.atomic_max(
        targets, _splat(channel, word), (channel.lanes < channel.size) & happened, sem="acquire", scope="sys"
    )


@triton.jit
def barrier(channel: Channel) -> Channel:
    rank, size, state, tag, step, lanes, offsets = channel
    step += 1
    arrivals, own = _ARRIVALS + (step & 1) * 8, tag << 16 | step & _STEP_MASK
    tl.debug_barrier()
    tl.atomic_xchg(
        _signal_pad(state) + arrivals + offsets + rank,
        _splat(channel, own),
        lanes < size,
        sem="release",
        scope="sys",
    )
    started, pending = cuda.globaltimer(), size
    while pending != 0:
        seen = _poll(channel, arrivals, lanes < size)
        is_late = (lanes < size) & (seen & _STEP_MASK != step & _STEP_MASK)
        differs = (lanes < size) & ~is_late & (seen != own)
        pending = _check_wait(channel, seen, is_late, differs, started)
    tl.debug_barrier()
    return Channel(rank, size, state, tag, step, lanes, offsets)


@triton.jit
def signal(channel: Channel, rank: tl.tensor) -> None:
    tl.debug_barrier()
    counters = _signal_pad(channel.state) + _SIGNALS + channel.offsets + channel.rank
    tl.atomic_add(counters, 1, _lane_of(channel, rank), sem="release", scope="sys")


@triton.jit
def wait(channel: Channel, rank: tl.tensor) -> Channel:
    chosen = _lane_of(channel, rank)
    taken = tl.atomic_add(_signal_pad(channel.state) + _TAKEN + channel.lanes, 1, chosen, sem="relaxed")
    started, pending = cuda.globaltimer(), channel.size
    while pending != 0:
        seen = _poll(channel, _SIGNALS, chosen)
        pending = _check_wait(channel, seen, chosen & (seen <= taken), channel.lanes < 0, started)
    tl.debug_barrier()
    return channel


@triton.jit
def send_words(channel: Channel, words: tl.tensor) -> None:
    """Before a barrier: write a word to the head of each rank's buffer. There are `MAX_RANKS` words."""
    rank = tl.arange(0, words.numel)
    heads = buffer(channel.state, channel.step + 1, rank).to(channel.state.dtype)
    tl.store(heads + channel.rank, words, rank < channel.size)


@triton.jit
def received_words(channel: Channel) -> tl.tensor:
    """After the barrier: each rank's word, or zeros after a fault. They are uniform across warps."""
    head = _BUFFERS + (2 * tl.program_id(0) + (channel.step & 1)) * (_BUFFER_BYTES // 8)
    is_rank, is_fault = channel.lanes < channel.size, channel.lanes == _FAULT_LANE
    addresses = channel.state + tl.where(is_fault, _FAULT, head + channel.lanes)
    words = tl.atomic_add(addresses, _splat(channel, 0), is_rank | is_fault, sem="relaxed", scope="sys")
    return tl.where(is_rank & (tl.max((is_fault & (words != 0)).to(tl.int32), 0) == 0), words, 0)


@triton.jit
def wait_for_count(state: tl.tensor, counter: tl.tensor, blocks: tl.tensor) -> None:
    """For one warp: spin until `blocks` of this kernel's blocks have incremented `counter`, or a fault.

    Those blocks have timeouts of their own, so this one expires only if some were never scheduled.
    """
    started, is_waiting = cuda.globaltimer(), tl.atomic_add(counter, 0, sem="acquire") < blocks
    while is_waiting:
        expired = (cuda.globaltimer() - started) // 2 > tl.load(state + _TIMEOUT)
        word = tl.cast(_STARVED, tl.int64) << _KIND_SHIFT | tl.load(state + _RANK) << _RANK_SHIFT
        tl.atomic_max(state + _FAULT, word, expired, sem="relaxed", scope="sys")
        is_waiting = (tl.atomic_add(counter, 0, sem="acquire") < blocks) & is_healthy(state)


@triton.jit
def on_rank(pointer: tl.tensor, offsets: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """`offsets` are in words."""
    offset = tl.multiple_of(tl.load(offsets + rank), 16) * 8
    return (pointer.to(tl.pointer_type(tl.uint8)) + offset).to(pointer.dtype)


@triton.jit
def buffer(state: tl.tensor, step: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """This channel's staging buffer on `rank`, which is written before a step and read after it."""
    first = (state + _BUFFERS).to(tl.pointer_type(tl.uint8))
    return on_rank(first + (2 * tl.program_id(0) + (step & 1)) * _BUFFER_BYTES, state + _OFFSETS, rank)


@triton.jit
def _signal_pad(state: tl.tensor) -> tl.tensor:
    return state + _HEADER + tl.program_id(0) * _SIGNAL_PAD


@triton.jit
def _splat(channel: Channel, word: tl.tensor) -> tl.tensor:
    """Gluon's atomics take no scalars."""
    return channel.offsets * 0 + word


@triton.jit
def _lane_of(channel: Channel, rank: tl.tensor) -> tl.tensor:
    return (channel.lanes == rank) & (channel.lanes < channel.size)


@triton.jit
def _read_fault(state: tl.tensor) -> tl.tensor:
    return tl.atomic_add(state + _FAULT, 0, sem="acquire", scope="sys")


@triton.jit
def _poll(channel: Channel, field: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Each rank's word in a field of the signal pad, and the fault word."""
    is_fault = channel.lanes == _FAULT_LANE
    addresses = tl.where(is_fault, _FAULT, _HEADER + tl.program_id(0) * _SIGNAL_PAD + field + channel.lanes)
    return tl.atomic_add(
        channel.state + addresses, _splat(channel, 0), wanted | is_fault, sem="acquire", scope="sys"
    )


@triton.jit
def _check_wait(
    channel: Channel, seen: tl.tensor, is_late: tl.tensor, differs: tl.tensor, started: tl.tensor
) -> tl.tensor:
    """Zero once the wait is over: all ranks have arrived with the same tag, or there is a fault."""
    lanes = channel.lanes
    has_fault = (lanes == _FAULT_LANE) & (seen != 0)
    bits = tl.sum(is_late.to(tl.int32) << lanes | differs.to(tl.int32) << 8 | has_fault.to(tl.int32) << 16, 0)
    pending = tl.where(bits >> 16 != 0, 0, bits)
    if pending >> 8 != 0:
        other = tl.max(tl.where(differs, seen >> _LABEL_SHIFT << 4 | lanes, 0), 0)
        report(channel, True, _MISMATCH, channel.rank, channel.tag >> (_LABEL_SHIFT - 16) << 14 | other)
    else:
        expired = cuda.globaltimer() - started > tl.load(channel.state + _TIMEOUT)
        report(channel, (pending != 0) & expired, _LATE, channel.rank, pending)
    return pending


@triton.jit
def sync_threads() -> None:
    """`__syncthreads` of the block or partition. Gluon's own has changed its name between releases."""
    tl.debug_barrier()
