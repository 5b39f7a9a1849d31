"""Moving one tile: between a tensor and registers, and between registers and a staging buffer.

A tile is `block_rows` rows of `width` elements, consecutive in one chunk of a tensor. With a wire, a row is
one block of the format. Staged, rows are `block_cols` apart, and the scales follow the last. Four rows of
"fp8":

    bytes 0-127     codes of row 0
    ...
    bytes 384-511   codes of row 3
    bytes 512-527   four float32 scales, and then padding to `tile_bytes` = 640
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm import wire
from narrowgauge.core import elements
from narrowgauge.quant.powers import choose_power

_LEAST_AMAX = tl.constexpr(wire.LEAST_AMAX)


class Chunks(NamedTuple):
    """Chunk c of a tensor starts at `c * stride`, and has `count - c * shrink` elements."""

    pointer: tl.tensor
    stride: tl.tensor
    count: tl.tensor
    shrink: tl.tensor
    run: tl.tuple  # empty, or else the chunks interleave in runs of this many elements
    width: tl.tensor


@triton.jit
def single_chunk(pointer: tl.tensor, count: tl.tensor, width: tl.tensor) -> Chunks:
    return Chunks(pointer, 0, count, 0, (), width)


@triton.jit
def rebase(chunks: Chunks, pointer: tl.tensor) -> Chunks:
    return Chunks(pointer, chunks.stride, chunks.count, chunks.shrink, chunks.run, chunks.width)


@triton.jit
def _row_starts(tile: tl.tensor, chunks: Chunks, CONFIG: tl.constexpr) -> tl.tensor:
    """The first element of each row."""
    return (
        tl.cast(tile, tl.int64) * CONFIG.block_rows + tl.arange(0, CONFIG.block_rows)[:, None]
    ) * chunks.width


@triton.jit
def _columns(CONFIG: tl.constexpr) -> tl.tensor:
    return tl.arange(0, CONFIG.block_cols)[None, :]


@triton.jit
def _locate(
    chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    chunk = tl.cast(chunk, tl.int64)
    index = _row_starts(tile, chunks, CONFIG) + _columns(CONFIG)
    mask = (index < chunks.count - chunk * chunks.shrink) & (_columns(CONFIG) < chunks.width)
    if len(chunks.run) > 0:
        index += index // chunks.run[0] * chunks.run[0] * (CONFIG.ranks - 1)
    return chunks.pointer + chunk * chunks.stride + index, mask


@triton.jit
def load(chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    pointers, mask = _locate(chunks, chunk, tile, CONFIG)
    return tl.load(pointers, mask, other=0)


@triton.jit
def load_once(chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """For data that no one else reads, so that L2 keeps the staging buffers instead."""
    pointers, mask = _locate(chunks, chunk, tile, CONFIG)
    return tl.load(pointers, mask, other=0, eviction_policy="evict_first")


@triton.jit
def store(chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, values: tl.tensor, CONFIG: tl.constexpr) -> None:
    pointers, mask = _locate(chunks, chunk, tile, CONFIG)
    tl.store(pointers, values.to(chunks.pointer.dtype.element_ty), mask, eviction_policy="evict_first")


@triton.jit
def _locate_staged(
    chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whole rows cross the link, so that a chunk of any size moves in vectorized loads."""
    used = _row_starts(tile, chunks, CONFIG) < chunks.count - tl.cast(chunk, tl.int64) * chunks.shrink
    offs = tl.arange(0, CONFIG.block_rows)[:, None] * CONFIG.block_cols + _columns(CONFIG)
    # This gives a thread as many codes as it has values, which spares a shuffle.
    offs = tl.max_contiguous(offs, [1, tl.constexpr(CONFIG.vector)])
    return offs, used & (_columns(CONFIG) < chunks.width), used


@triton.jit
def _scales(staged: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    first = staged + CONFIG.block_rows * CONFIG.block_cols
    if CONFIG.wire != "mxfp8":
        first = first.to(tl.pointer_type(tl.float32))
    return first + tl.arange(0, CONFIG.block_rows)[:, None]


@triton.jit
def store_staged(
    staged: tl.tensor,
    chunks: Chunks,
    chunk: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """`chunks` gives the dtype, and says which rows are used."""
    offs, mask, used = _locate_staged(chunks, chunk, tile, CONFIG)
    if CONFIG.wire is None:
        tl.store(staged.to(chunks.pointer.dtype) + offs, values.to(chunks.pointer.dtype.element_ty), mask)
    else:
        codes, scales = encode(values.to(tl.float32), CONFIG)
        tl.store(staged + offs, codes, mask)
        # With a column for each of a row's threads, the scales are stored by the threads that hold them.
        thread = tl.arange(0, CONFIG.block_cols // CONFIG.vector)[None, :]
        tl.store(tl.max_contiguous(_scales(staged, CONFIG) + thread, [1, 2]), scales, used & (thread == 0))


@triton.jit
def load_staged(
    staged: tl.tensor, chunks: Chunks, chunk: tl.tensor, tile: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The inverse of `store_staged`. A wire's values are float32."""
    offs, mask, used = _locate_staged(chunks, chunk, tile, CONFIG)
    if CONFIG.wire is None:
        values = tl.load(staged.to(chunks.pointer.dtype) + offs, mask, other=0)
    else:
        codes, scales = tl.load(staged + offs, mask, other=0), tl.load(_scales(staged, CONFIG), used, other=0)
        values = decode(codes, scales, CONFIG)
    return values


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.wire == "int8":
        values = codes.to(tl.int8, bitcast=True).to(tl.float32) * scales
    else:
        values = elements.decode(codes, "e4m3", CONFIG.native)
        values *= elements.decode_e8m0(scales) if CONFIG.wire == "mxfp8" else scales
    return values


@triton.jit
def encode(values: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    amax = tl.max(elements.magnitude_bits(values), 1, keep_dims=True).to(tl.float32, bitcast=True)
    if CONFIG.wire == "mxfp8":
        power, factor = choose_power(amax, "e4m3", "floor")
        scales = power.to(tl.uint8)
    else:
        factor = _divide(
            127.0 if CONFIG.wire == "int8" else 448.0, tl.where(amax < _LEAST_AMAX, _LEAST_AMAX, amax)
        )
        scales = _divide(1.0, factor)
    if CONFIG.wire == "int8":
        # The sum's ulp is 1, so it rounds to nearest even, and its low byte is the code.
        codes = tl.fma(values, factor, 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.uint8)
    else:
        codes = elements.encode(values * factor, "e4m3", CONFIG.native)
    return codes, scales


@triton.jit
def _divide(top: tl.constexpr, bottom: tl.tensor) -> tl.tensor:
    """One correction of the approximate quotient. `div_rn` would be a third of the cast's instructions."""
    inverse = 1.0 / bottom
    quotient = top * inverse
    return tl.fma(tl.fma(-bottom, quotient, top), inverse, quotient)


@triton.jit
def poison(pointer: tl.tensor, count: tl.tensor, lanes: tl.tensor) -> None:
    """Set every bit, which is NaN in every floating-point format."""
    size = tl.cast(count, tl.int64) * (pointer.dtype.element_ty.primitive_bitwidth // 8)
    for first in range(0, size, lanes.numel):
        tl.store(
            pointer.to(tl.pointer_type(tl.uint8)) + first + lanes,
            (lanes | 255).to(tl.uint8),
            first + lanes < size,
        )
