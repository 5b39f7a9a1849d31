"""Moving one tile: between a tensor and registers, and between registers and a cell of a slot.

A tile is HEIGHT lines of `width` elements, which follow each other in a piece of a tensor. On a wire, a line
is one block of the format. In a cell, lines are WIDTH apart, and a wire's scales follow the last one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm import wire
from narrowgauge.core import elements
from narrowgauge.quant.powers import choose_power

_LEAST_AMAX = tl.constexpr(wire.LEAST_AMAX)


class Pieces(NamedTuple):
    """Piece p of a tensor starts at `p * stride`, and has `count - p * shrink` elements."""

    pointer: tl.tensor
    stride: tl.tensor
    count: tl.tensor
    shrink: tl.tensor
    run: tl.tuple  # empty, or else the pieces take turns, with this many elements each
    width: tl.tensor


@triton.jit
def whole(pointer: tl.tensor, count: tl.tensor, width: tl.tensor) -> Pieces:
    return Pieces(pointer, 0, count, 0, (), width)


@triton.jit
def alike(pieces: Pieces, pointer: tl.tensor) -> Pieces:
    return Pieces(pointer, pieces.stride, pieces.count, pieces.shrink, pieces.run, pieces.width)


@triton.jit
def _lines(tile: tl.tensor, pieces: Pieces, METHOD: tl.constexpr) -> tl.tensor:
    """The first element of each line."""
    return (tl.cast(tile, tl.int64) * METHOD.height + tl.arange(0, METHOD.height)[:, None]) * pieces.width


@triton.jit
def _columns(METHOD: tl.constexpr) -> tl.tensor:
    return tl.arange(0, METHOD.width)[None, :]


@triton.jit
def _locate(
    pieces: Pieces, piece: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    piece = tl.cast(piece, tl.int64)
    index = _lines(tile, pieces, METHOD) + _columns(METHOD)
    inside = (index < pieces.count - piece * pieces.shrink) & (_columns(METHOD) < pieces.width)
    if len(pieces.run) > 0:
        index += index // pieces.run[0] * pieces.run[0] * (METHOD.ranks - 1)
    return pieces.pointer + piece * pieces.stride + index, inside


@triton.jit
def load(pieces: Pieces, piece: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    pointers, inside = _locate(pieces, piece, tile, METHOD)
    return tl.load(pointers, inside, other=0)


@triton.jit
def load_once(pieces: Pieces, piece: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """For what no one else reads, so that L2 keeps the slots instead."""
    pointers, inside = _locate(pieces, piece, tile, METHOD)
    return tl.load(pointers, inside, other=0, eviction_policy="evict_first")


@triton.jit
def store(pieces: Pieces, piece: tl.tensor, tile: tl.tensor, values: tl.tensor, METHOD: tl.constexpr) -> None:
    pointers, inside = _locate(pieces, piece, tile, METHOD)
    tl.store(pointers, values.to(pieces.pointer.dtype.element_ty), inside, eviction_policy="evict_first")


@triton.jit
def _locate_in_cell(
    pieces: Pieces, piece: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whole lines cross the link, so that a piece of any size moves in wide loads."""
    used = _lines(tile, pieces, METHOD) < pieces.count - tl.cast(piece, tl.int64) * pieces.shrink
    places = tl.arange(0, METHOD.height)[:, None] * METHOD.width + _columns(METHOD)
    # This gives a thread as many codes as it has values, which spares a shuffle.
    places = tl.max_contiguous(places, [1, tl.constexpr(METHOD.vector)])
    return places, used & (_columns(METHOD) < pieces.width), used


@triton.jit
def _scales(cell: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    first = cell + METHOD.height * METHOD.width
    if METHOD.wire != "mxfp8":
        first = first.to(tl.pointer_type(tl.float32))
    return first + tl.arange(0, METHOD.height)[:, None]


@triton.jit
def put(
    cell: tl.tensor,
    pieces: Pieces,
    piece: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
    METHOD: tl.constexpr,
) -> None:
    """`pieces` gives the dtype, and says which lines are used."""
    places, inside, used = _locate_in_cell(pieces, piece, tile, METHOD)
    if METHOD.wire is None:
        tl.store(cell.to(pieces.pointer.dtype) + places, values.to(pieces.pointer.dtype.element_ty), inside)
    else:
        codes, scales = encode(values.to(tl.float32), METHOD)
        tl.store(cell + places, codes, inside)
        # With a column for each of a line's threads, the scales leave from the threads that have them.
        thread = tl.arange(0, METHOD.width // METHOD.vector)[None, :]
        tl.store(tl.max_contiguous(_scales(cell, METHOD) + thread, [1, 2]), scales, used & (thread == 0))


@triton.jit
def get(
    cell: tl.tensor, pieces: Pieces, piece: tl.tensor, tile: tl.tensor, METHOD: tl.constexpr
) -> tl.tensor:
    """The inverse of `put`. A wire's values are float32."""
    places, inside, used = _locate_in_cell(pieces, piece, tile, METHOD)
    if METHOD.wire is None:
        values = tl.load(cell.to(pieces.pointer.dtype) + places, inside, other=0)
    else:
        codes, scales = tl.load(cell + places, inside, other=0), tl.load(_scales(cell, METHOD), used, other=0)
        values = decode(codes, scales, METHOD)
    return values


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    if METHOD.wire == "int8":
        values = codes.to(tl.int8, bitcast=True).to(tl.float32) * scales
    else:
        values = elements.decode(codes, "e4m3", METHOD.native)
        values *= elements.decode_e8m0(scales) if METHOD.wire == "mxfp8" else scales
    return values


@triton.jit
def encode(values: tl.tensor, METHOD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    amax = tl.max(elements.magnitude_bits(values), 1, keep_dims=True).to(tl.float32, bitcast=True)
    if METHOD.wire == "mxfp8":
        power, factor = choose_power(amax, "e4m3", "floor")
        scales = power.to(tl.uint8)
    else:
        factor = _divide(
            127.0 if METHOD.wire == "int8" else 448.0, tl.where(amax < _LEAST_AMAX, _LEAST_AMAX, amax)
        )
        scales = _divide(1.0, factor)
    if METHOD.wire == "int8":
        # The sum's last place is 1, so it rounds to even, and its low byte is the code.
        codes = tl.fma(values, factor, 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.uint8)
    else:
        codes = elements.encode(values * factor, "e4m3", METHOD.native)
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
