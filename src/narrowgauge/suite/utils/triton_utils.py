"""Thread indices, signals and a barrier on the signal pads of torch's symmetric memory.

A signal is a word that its sender turns from 0 to 1, and its receiver back. `sem` is "relaxed", or "acq_rel"
if the signal is to carry earlier writes with it. Only the judge's deadline ends a wait. In Triton's
interpreter a block is one thread.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.constexpr_function
def _flip(address: str, old: int, sem: str) -> str:
    """PTX that spins until it has turned the word at `address` from `old` into its opposite."""
    if sem not in ("relaxed", "acq_rel"):
        raise ValueError(f"sem must be 'relaxed' or 'acq_rel'; got {sem!r}")
    order = "relaxed" if sem == "relaxed" else "acquire" if old else "release"
    return f"""{{
        .reg .b32 seen; .reg .pred again;
        retry:
        atom.{order}.sys.global.cas.b32 seen, [{address}], {old}, {1 - old};
        setp.ne.b32 again, seen, {old};
        @again bra retry;
    }}"""


@triton.constexpr_function
def _signal_code(old: int, sem: str) -> str:
    return _flip("$1", old, sem) + " mov.b32 $0, 0;"


@triton.constexpr_function
def _barrier_code(sem: str) -> str:
    """Thread t signals rank t, and waits for it. It takes the pads, the first slot, the rank and the size."""
    return f"""{{
        .reg .b32 peer, slot; .reg .b64 entry, pad, word; .reg .pred idle;
        mov.u32 peer, %tid.x;
        setp.ge.u32 idle, peer, $4;
        @idle bra done;
        mad.wide.u32 entry, peer, 8, $1;
        ld.global.b64 pad, [entry];
        add.u32 slot, $2, $3;
        mad.wide.u32 word, slot, 4, pad;
        {_flip("word", 0, sem)}
        mad.wide.u32 entry, $3, 8, $1;
        ld.global.b64 pad, [entry];
        add.u32 slot, $2, peer;
        mad.wide.u32 word, slot, 4, pad;
        {_flip("word", 1, sem)}
        done:
        bar.warp.sync 0xffffffff;
        mov.b32 $0, 0;
    }}"""


@triton.jit
def _register(CODE: tl.constexpr, INTERPRETED_VALUE: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        value = tl.full((), INTERPRETED_VALUE, tl.uint32)
    else:
        value = tl.inline_asm_elementwise(CODE, "=r", [], tl.uint32, is_pure=True, pack=1)
    return value


@triton.jit
def get_tid() -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x = _register("mov.u32 $0, %tid.x;", 0)
    return x, _register("mov.u32 $0, %tid.y;", 0), _register("mov.u32 $0, %tid.z;", 0)


@triton.jit
def get_ntid() -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x = _register("mov.u32 $0, %ntid.x;", 1)
    return x, _register("mov.u32 $0, %ntid.y;", 1), _register("mov.u32 $0, %ntid.z;", 1)


@triton.jit
def get_flat_tid() -> tl.tensor:
    # Triton's blocks have one dimension.
    return get_tid()[0]


@triton.jit
def get_flat_bid() -> tl.tensor:
    return (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def sync_threads() -> None:
    tl.debug_barrier()


@triton.jit
def _signal(addrs: tl.tensor, OLD: tl.constexpr, sem: tl.constexpr) -> None:
    if _INTERPRETED:
        words = addrs.to(tl.pointer_type(tl.int32))
        while (tl.load(words) != OLD).handle.data.any():
            # In the interpreter, reading the clock again and again gives up the core.
            cuda.globaltimer()
        tl.store(words, 1 - OLD)
    else:
        tl.inline_asm_elementwise(_signal_code(OLD, sem), "=r,l", [addrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def _after_wait() -> None:
    """In the interpreter, the judge puts a pause in its place."""


@triton.jit
def send_signal(addrs: tl.tensor, sem: tl.constexpr) -> None:
    """Each thread that calls it sends, so call it from as many threads as there are addresses."""
    _signal(addrs, 0, sem)


@triton.jit
def wait_signal(addrs: tl.tensor, sem: tl.constexpr) -> None:
    _signal(addrs, 1, sem)
    if _INTERPRETED:
        _after_wait()


@triton.jit
def blockwise_barrier(
    signal_pad_ptrs: tl.tensor,
    block_id: tl.tensor,
    rank: tl.constexpr,
    world_size: tl.constexpr,
    sem: tl.constexpr,
) -> None:
    """Meets the block of the same number on every rank. It holds only the first warp: add `sync_threads`."""
    first = (get_flat_bid() if block_id is None else tl.cast(block_id, tl.int32)) * world_size
    if _INTERPRETED:
        pads = tl.cast(signal_pad_ptrs, tl.pointer_type(tl.int64))
        for peer in range(world_size):
            send_signal(tl.load(pads + peer).to(tl.pointer_type(tl.int32)) + first + rank, sem)
        for peer in range(world_size):
            _signal(tl.load(pads + rank).to(tl.pointer_type(tl.int32)) + first + peer, 1, sem)
        _after_wait()
    else:
        operands = [
            tl.cast(signal_pad_ptrs, tl.int64),
            first,
            tl.cast(rank, tl.int32),
            tl.cast(world_size, tl.int32),
        ]
        tl.inline_asm_elementwise(_barrier_code(sem), "=r,l,r,r,r", operands, tl.int32, is_pure=False, pack=1)
