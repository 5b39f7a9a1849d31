"""What the cast kernels share: one program for each 128x128 tile, and where its results go."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements, formats
from narrowgauge.core.group_kernels import BLOCK, first_block, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.stacks import stacking
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

# Sizes that follow the token count, which must not pick the kernel.
UNSPECIALIZED = [
    "rowwise_scales",
    "rowwise_rows",
    "gather",
    "groups",
    "matrices",
    "height",
    "row_tiles",
    "skips",
]
# With more rows for each group, few have none, and the look-up would only delay each program.
_MOST_ROWS_TO_SKIP = 16


class Target(NamedTuple):
    """An `Operand`, as a kernel sees it."""

    data: tl.tensor
    scale: tl.tensor
    HEIGHT: tl.constexpr
    K_BLOCK_MAJOR: tl.constexpr


class Span(NamedTuple):
    """The rows of one K-block of a target that a tile fills."""

    matrix: tl.tensor
    matrices: tl.tensor
    k_block: tl.tensor
    k_blocks: tl.tensor
    first: tl.tensor
    count: tl.tensor
    rows: tl.tensor


@triton.jit
def locate(
    table: tl.tensor,
    groups: tl.tensor,
    matrices: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_tiles: tl.tensor,
    GATHERS: tl.constexpr = False,
) -> tuple[Span, Span, tl.tensor]:
    """This program's rowwise and colwise spans, and how many of its rows to read rather than zero."""
    column_tiles = (width + BLOCK - 1) // BLOCK
    if GATHERS:
        # Down the rows first, so that one that is gathered again is still in L2.
        column_tile, row_tile = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles
    else:
        column_tile, row_tile = tl.program_id(0) % column_tiles, tl.program_id(0) // column_tiles % row_tiles
    matrix = tl.program_id(0) // column_tiles // row_tiles
    if table is None:
        row = row_tile.to(tl.int64) * BLOCK
        row_count = tl.minimum(height - row, BLOCK).to(tl.int32)
        valid_rows = row_count
    else:
        row = start_row(table, row_tile)
        row_count = start_row(table, row_tile + 1) - row
        valid_rows = tl.where(group_of(table, row_tile) < groups, row_count, 0)
    column = column_tile.to(tl.int64) * BLOCK
    column_count = tl.minimum(width - column, BLOCK).to(tl.int32)
    matrix = matrix.to(tl.int64)
    return (
        Span(matrix, matrices, column_tile, column_tiles, row.to(tl.int64), row_count, height),
        Span(matrix, matrices, row_tile, row_tiles, column, column_count, width),
        valid_rows,
    )


@triton.jit
def is_idle(routed: tl.tensor, skips: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """Whether a matrix is known to have no rows in this table."""
    idle = skips != 0
    if idle:
        idle = first_block(routed, matrix) == first_block(routed, matrix + 1)
    return idle


@triton.jit
def row_index(target: Target, span: Span, offset: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """The index of row `offset` among the target's scales or, with a height of 1, its rows of codes."""
    row, rows = span.first // HEIGHT + offset, (span.rows + (HEIGHT - 1)) // HEIGHT
    if target.K_BLOCK_MAJOR:
        index = (span.k_block.to(tl.int64) * span.matrices + span.matrix) * rows + row
    else:
        index = (span.matrix * rows + row) * span.k_blocks + span.k_block
    return index


@triton.jit
def decode_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    span: Span,
    valid_rows: tl.tensor,
    row: tl.tensor,
    element: tl.tensor,
) -> tl.tensor:
    """A tile that was cast rowwise, in bfloat16, with zeros from row `valid_rows` on."""
    index = row_index(Target(codes, scales, 1, True), span, row, 1)
    stored = tl.load(codes + index * BLOCK + element, row < valid_rows)
    values = elements.decode(stored.to(tl.uint8, bitcast=True), "e4m3", stored.dtype.is_fp8())
    return tl.where(row < valid_rows, values * tl.load(scales + index, row < valid_rows), 0.0).to(tl.bfloat16)


@triton.jit
def with_rows(span: Span, rows: tl.tensor) -> Span:
    return Span(span.matrix, span.matrices, span.k_block, span.k_blocks, span.first, span.count, rows)


def target_arguments(rowwise: Operand | None, colwise: Operand | None) -> tuple[object, ...]:
    """A kernel's `rowwise, rowwise_scales, rowwise_rows, colwise, colwise_scales`."""
    columns = (None, None) if colwise is None else (elements.for_writing(colwise.data), colwise.scale)
    if rowwise is None:
        return None, None, 0, *columns
    # From one matrix to the next: more than its own rows, if it is a gate's or an up's half of an operand.
    rows = rowwise.data.stride(1) // formats.BLOCK if rowwise.swizzled else rowwise.data.shape[2]
    return elements.for_writing(rowwise.data), rowwise.scale, rows, *columns


def launch_recast(
    kernel: triton.KernelInterface,
    rowwise: Operand,
    colwise: Operand,
    blocks: RowBlocks,
    rule: str,
    warps: int,
    registers: int | None = None,
) -> None:
    arguments = (
        *(elements.for_reading(rowwise.data), rowwise.scale),
        *(elements.for_writing(colwise.data), colwise.scale),
        *(blocks.table, blocks.groups, blocks.rows, colwise.data.shape[2], blocks.capacity),
    )
    call = Launch(kernel, blocks.capacity * rowwise.data.shape[0], arguments, (colwise.height, rule), warps)
    launch(rowwise.data.device, call._replace(registers=registers))


def launch_cast(
    kernel: triton.KernelInterface,
    x: torch.Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
    routed: RowBlocks | None,
    warps: int,
    registers: int | None = None,
) -> None:
    matrices, matrix_stride = stacking(x)
    height, width = x.shape[-2] if gather is None else gather.shape[0], x.shape[-1]
    row_tiles = formats.ceil_div(height, formats.BLOCK) if blocks is None else blocks.capacity
    arguments = (
        *(x, matrix_stride, *x.stride()[-2:], gather),
        *target_arguments(rowwise, colwise),
        *((None, 0) if blocks is None else (blocks.table, blocks.groups)),
        *(matrices, height, width, row_tiles),
        *((None, 0) if routed is None else (routed.table, int(routed.rows <= _MOST_ROWS_TO_SKIP * matrices))),
    )
    k_block_major = (rowwise is None or rowwise.swizzled) and (colwise is None or colwise.swizzled)
    constants = (
        rowwise and rowwise.height,
        colwise and colwise.height,
        k_block_major,
        rule,
        TRITON_DTYPES[via],
    )
    programs = matrices * row_tiles * formats.ceil_div(width, formats.BLOCK)
    launch(x.device, Launch(kernel, programs, arguments, constants, warps, registers=registers))
