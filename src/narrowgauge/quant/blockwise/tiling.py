"""What the cast kernels share: one program for each 128x128 tile, and where its results go."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements, formats
from narrowgauge.core.group_kernels import BLOCK, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.stacks import stacking
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

# Sizes that follow the token count, which must not pick the kernel.
UNSPECIALIZED = ["gather", "groups", "matrices", "height", "row_tiles"]


class Target(NamedTuple):
    """`Operand`, as a kernel sees them."""

    data: tl.tensor
    scale: tl.tensor
    HEIGHT: tl.constexpr
    PANEL_MAJOR: tl.constexpr


class Span(NamedTuple):
    """The rows of one panel of a target that a tile fills."""

    matrix: tl.tensor
    matrices: tl.tensor
    panel: tl.tensor
    panels: tl.tensor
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
    """This program's span of rows, its span of columns, and how many of the rows to read rather than zero."""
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
        readable = row_count
    else:
        row = start_row(table, row_tile)
        row_count = start_row(table, row_tile + 1) - row
        readable = tl.where(group_of(table, row_tile) < groups, row_count, 0)
    column = column_tile.to(tl.int64) * BLOCK
    column_count = tl.minimum(width - column, BLOCK).to(tl.int32)
    matrix = matrix.to(tl.int64)
    return (
        Span(matrix, matrices, column_tile, column_tiles, row.to(tl.int64), row_count, height),
        Span(matrix, matrices, row_tile, row_tiles, column, column_count, width),
        readable,
    )


@triton.jit
def line_index(target: Target, span: Span, offset: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """The index of row `offset` among the target's scales or, with a height of 1, its 128-byte lines."""
    row, rows = span.first // HEIGHT + offset, (span.rows + (HEIGHT - 1)) // HEIGHT
    if target.PANEL_MAJOR:
        index = (span.panel.to(tl.int64) * span.matrices + span.matrix) * rows + row
    else:
        index = (span.matrix * rows + row) * span.panels + span.panel
    return index


@triton.jit
def decode_lines(
    codes: tl.tensor,
    scales: tl.tensor,
    span: Span,
    readable: tl.tensor,
    row: tl.tensor,
    element: tl.tensor,
) -> tl.tensor:
    """A tile that was cast by rows, in bfloat16, with zeros from row `readable` on."""
    line = line_index(Target(codes, scales, 1, True), span, row, 1)
    stored = tl.load(codes + line * BLOCK + element, row < readable)
    values = elements.decode(stored.to(tl.uint8, bitcast=True), "e4m3", stored.dtype.is_fp8())
    return tl.where(row < readable, values * tl.load(scales + line, row < readable), 0.0).to(tl.bfloat16)


def launch_recast(
    kernel: triton.KernelInterface,
    rows: Operand,
    columns: Operand,
    blocks: RowBlocks,
    rule: str,
    warps: int,
    registers: int | None = None,
) -> None:
    arguments = (
        *(elements.for_reading(rows.data), rows.scale, elements.for_writing(columns.data), columns.scale),
        *(blocks.table, blocks.groups, blocks.rows, columns.data.shape[2], blocks.capacity),
    )
    call = Launch(kernel, blocks.capacity * len(rows.data), arguments, (columns.height, rule), warps)
    launch(rows.data.device, call._replace(registers=registers))


def launch_cast(
    kernel: triton.KernelInterface,
    x: torch.Tensor,
    rows: Operand | None,
    columns: Operand | None,
    blocks: RowBlocks | None,
    rule: str,
    via: torch.dtype,
    gather: torch.Tensor | None,
    warps: int,
    registers: int | None = None,
) -> None:
    matrices, matrix_stride = stacking(x)
    height, width = x.shape[-2] if gather is None else len(gather), x.shape[-1]
    row_tiles = formats.ceil_div(height, formats.BLOCK) if blocks is None else blocks.capacity
    arguments = (
        *(x, matrix_stride, *x.stride()[-2:], gather),
        *((None, None) if rows is None else (elements.for_writing(rows.data), rows.scale)),
        *((None, None) if columns is None else (elements.for_writing(columns.data), columns.scale)),
        *((None, 0) if blocks is None else (blocks.table, blocks.groups)),
        *(matrices, height, width, row_tiles),
    )
    panel_major = (rows is None or rows.swizzled) and (columns is None or columns.swizzled)
    constants = (rows and rows.height, columns and columns.height, panel_major, rule, TRITON_DTYPES[via])
    programs = matrices * row_tiles * formats.ceil_div(width, formats.BLOCK)
    launch(x.device, Launch(kernel, programs, arguments, constants, warps, registers=registers))
