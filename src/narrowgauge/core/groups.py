"""Ragged groups of rows, described once for every kernel."""

import itertools
from typing import NamedTuple

import torch

from narrowgauge.core.errors import check_device, check_shape, check_tensor
from narrowgauge.core.formats import BLOCK

# Row numbers are int32, and TMA's ragged addressing spends one more bit.
MAX_ROWS = 2**30

# The columns of RowBlocks.table.
START_ROW, GROUP, FIRST_BLOCK = range(3)


class RowBlocks(NamedTuple):
    """The rows, cut into blocks of at most 128 that never span two groups.

    Rows past the last offset form one more group, the tail, numbered `groups`. In line i of `table`:

    - START_ROW is the first row of block i, which ends where block i + 1 starts;
    - GROUP is the group of block i;
    - FIRST_BLOCK is the first block of group i, so line `groups + 1` holds the number of blocks in use.

    Blocks that are not in use are empty and belong to the tail. The table is valid whatever the offsets
    were, so kernels that read only the table cannot be sent outside a buffer.
    """

    table: torch.Tensor
    rows: int
    groups: int

    @property
    def capacity(self) -> int:
        """The most blocks that any offsets can need."""
        return (self.rows + (BLOCK - 1) * (self.groups + 1)) // BLOCK

    def row_slices(self) -> list[slice]:
        """Each group's rows, without the tail. This waits for the device, so only references call it."""
        bounds = self.table[self.table[: self.groups + 1, FIRST_BLOCK], START_ROW].tolist()
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def block_slices(self) -> list[slice]:
        """Each group's blocks, without the tail. This waits for the device too."""
        bounds = self.table[: self.groups + 1, FIRST_BLOCK].tolist()
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def padded_ends(self) -> torch.Tensor:
        """Where each group would end if every block were full."""
        return self.table[1 : self.groups + 1, FIRST_BLOCK] * BLOCK


def check_offs(offs: torch.Tensor, rows: torch.Tensor, groups: int | None) -> None:
    """Check all that can be known of group ends without reading them."""
    check_tensor("offs", offs, [torch.int32])
    check_shape("offs", offs, G=groups)
    check_device("offs", offs, rows.device)
    if rows.shape[0] + BLOCK * offs.shape[0] > MAX_ROWS:
        raise ValueError(
            f"rows + 128 * groups must be at most {MAX_ROWS}; "
            f"got {rows.shape[0]} rows, {offs.shape[0]} groups"
        )


def empty_blocks(offs: torch.Tensor, rows: int) -> RowBlocks:
    groups = offs.shape[0]
    # More than the blocks and more than the groups, each with a line to close the last.
    return RowBlocks(offs.new_empty((rows // BLOCK + groups + 3, 3)), rows, groups)


def plan_blocks(offs: torch.Tensor, rows: int, backend: str) -> RowBlocks:
    """Cut groups into blocks. Bad offsets raise on the CPU; a GPU clamps each to [the one before, rows]."""
    if offs.is_cpu:
        _check_ends(offs.tolist(), rows)
    blocks = empty_blocks(offs, rows)
    if backend == "reference":
        fill_table(offs, blocks)
    else:
        from narrowgauge.core import group_kernels

        group_kernels.fill_table(offs, blocks)
    return blocks


def fill_table(offs: torch.Tensor, blocks: RowBlocks) -> None:
    table, rows, groups = blocks
    ends = offs.long().clamp(0, rows).cummax(0).values
    bounds = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), rows)])
    first_block = torch.cat([ends.new_zeros(1), ((bounds.diff() + BLOCK - 1) // BLOCK).cumsum(0)])
    line = torch.arange(table.shape[0], device=table.device)
    group = torch.searchsorted(first_block[1:-1], line, right=True)
    table[:, START_ROW] = (bounds[group] + (line - first_block[group]) * BLOCK).clamp(max=rows)
    table[:, GROUP] = group
    table[:, FIRST_BLOCK] = first_block[line.clamp(max=groups + 1)]


def _check_ends(ends: list[int], rows: int) -> None:
    for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if end < start:
            raise ValueError(
                f"offs must hold group ends that never fall; got offs[{index}] = {end} after {start}"
            )
        if end > rows:
            raise ValueError(f"offs must not exceed the {rows} rows; got offs[{index}] = {end}")
