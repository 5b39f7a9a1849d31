"""Where the bytes of one 128x128 tile lie in a rowwise or a colwise cast.

A line is what the blocks run along: a row of x in a rowwise cast, and a column in a colwise one. Swizzled
scales come in atoms of 512 bytes, each for 128 lines by 4 blocks:

    bytes 0-3     line 0, blocks 0-3
    bytes 4-7     line 32
    bytes 8-15    lines 64 and 96
    bytes 16-19   line 1, and so on
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.quant.micro.strips import Grid, Strip, ceil_div_by

_ATOM = tl.constexpr(512)


class Span(NamedTuple):
    """`lines` lines of `blocks` blocks. Those that are not valid are padding, and zero."""

    first_block: tl.tensor  # counting through all lines
    line_blocks: tl.tensor  # from one line to the next
    lines: tl.tensor
    blocks: tl.tensor
    valid_lines: tl.tensor
    valid_blocks: tl.tensor
    swizzled_start: tl.tensor
    swizzled_bytes: tl.tensor


@triton.jit
def rowwise_span(grid: Grid, strip: Strip, column_tile: tl.tensor, LENGTH: tl.constexpr) -> Span:
    PER_TILE: tl.constexpr = BLOCK // LENGTH
    line_blocks = tl.cast(ceil_div_by(grid.width, LENGTH), tl.int64)
    start, line_atoms = column_tile.to(tl.int64) * PER_TILE, ceil_div_by(line_blocks, 4)
    blocks = tl.minimum(line_blocks - start, PER_TILE).to(tl.int32)
    swizzled_start = (strip.number * line_atoms + start // 4) * _ATOM
    swizzled_bytes = ceil_div_by(blocks, 4) * _ATOM
    if grid.offs is not None:
        left = (grid.height + BLOCK * grid.groups) * line_atoms * 4 - swizzled_start
        swizzled_bytes = tl.maximum(tl.minimum(left, swizzled_bytes), 0).to(tl.int32)
    first_block = (strip.matrix.to(tl.int64) * grid.height + strip.first) * line_blocks + start
    return Span(
        first_block,
        line_blocks,
        strip.count,
        blocks,
        strip.valid_rows,
        blocks,
        swizzled_start,
        swizzled_bytes,
    )


@triton.jit
def colwise_span(
    grid: Grid, strip: Strip, column_tile: tl.tensor, line_blocks: tl.tensor, LENGTH: tl.constexpr
) -> Span:
    PER_TILE: tl.constexpr = BLOCK // LENGTH
    line_blocks, column = line_blocks.to(tl.int64), column_tile.to(tl.int64) * BLOCK
    lines = tl.minimum(grid.width - column, BLOCK).to(tl.int32)
    within = strip.index.to(tl.int64) * PER_TILE
    start = strip.blocks_before + within
    valid_blocks = ceil_div_by(strip.valid_rows, LENGTH)
    blocks, group_atoms = valid_blocks, ceil_div_by(strip.size, 4 * LENGTH).to(tl.int64)
    if grid.offs is not None:
        in_tail = strip.group == grid.groups
        blocks = tl.where(in_tail, tl.minimum(line_blocks - start, PER_TILE).to(tl.int32), blocks)
        group_atoms = tl.where(in_tail, line_blocks // 4 + grid.groups - strip.atoms_before, group_atoms)
    atom = strip.atoms_before.to(tl.int64) * ceil_div_by(grid.width, BLOCK) + column_tile * group_atoms
    atoms = tl.minimum(group_atoms - within // 4, PER_TILE // 4).to(tl.int32)
    first_block = (strip.matrix.to(tl.int64) * grid.width + column) * line_blocks + start
    swizzled_start = (atom + within // 4) * _ATOM
    return Span(
        first_block,
        line_blocks,
        lines,
        blocks,
        lines,
        valid_blocks,
        swizzled_start,
        tl.maximum(atoms, 0) * _ATOM,
    )


@triton.jit
def data_at(
    data: tl.tensor, span: Span, line: tl.tensor, byte: tl.tensor, LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, and which of them lie in the span. `byte` counts through all of a tile's line."""
    BYTES: tl.constexpr = byte.shape[1] * LENGTH // BLOCK
    pointers = data + (span.first_block + line * span.line_blocks) * BYTES + byte
    return pointers, (line < span.lines) & (byte < span.blocks * BYTES)


@triton.jit
def scales_at(
    scales: tl.tensor, span: Span, line: tl.tensor, block: tl.tensor, SWIZZLED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if SWIZZLED:
        offset = (line % 32) * 16 + (line // 32) * 4 + ((block // 4) * _ATOM + block % 4)
        pointers, mask = scales + span.swizzled_start + offset, offset < span.swizzled_bytes
    else:
        pointers = scales + span.first_block + line * span.line_blocks + block
        mask = (line < span.lines) & (block < span.blocks)
    return pointers, mask


@triton.jit
def is_valid(span: Span, line: tl.tensor, block: tl.tensor) -> tl.tensor:
    return (line < span.valid_lines) & (block < span.valid_blocks)
