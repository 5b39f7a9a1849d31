"""Cutting groups into row blocks, on any back end. `RowBlocks` describes the table."""

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import (
    FIRST_BLOCK,
    GROUP,
    START_ROW,
    RowBlocks,
    check_ends,
    empty_blocks,
    group_bounds,
    pad_bounds,
)
from narrowgauge.runtime.op import SHAPES_ONLY


def plan_blocks(offs: Tensor, rows: int, backend: str, used: Tensor | None = None) -> RowBlocks:
    """Bad offsets raise on the CPU; a GPU clamps each to [the one before, rows].

    Rows from `used` on, a count on the device, need get no blocks. Kernels then leave them unwritten.
    """
    blocks = empty_blocks(offs, rows)
    if backend == SHAPES_ONLY:
        return blocks
    check_ends(offs, rows)
    if backend == "reference":
        fill_table(offs, blocks)
    else:
        from narrowgauge.core import group_kernels

        group_kernels.fill_table(offs, blocks, used)
    return blocks


def fill_table(offs: Tensor, blocks: RowBlocks) -> None:
    table, rows, groups = blocks
    bounds = group_bounds(offs, rows)
    first_block = pad_bounds(bounds, BLOCK) // BLOCK
    line = torch.arange(table.shape[0], device=table.device)
    group = torch.searchsorted(first_block[1:-1], line, right=True)
    table[:, START_ROW] = (bounds[group] + (line - first_block[group]) * BLOCK).clamp(max=rows)
    table[:, GROUP] = group
    table[:, FIRST_BLOCK] = first_block[line.clamp(max=groups + 1)]
    table[-1, FIRST_BLOCK] = 0
