"""Ragged groups of rows, described once for every kernel."""

import itertools
from typing import NamedTuple

import torch

from narrowgauge.core.errors import Shaped, check_device, check_shape, check_tensor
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
      The last line holds `counter` instead.

    Blocks that are not in use are empty and belong to the tail. The table is valid whatever the offsets
    were, so kernels that read only the table cannot be sent outside a buffer. For 300 rows and
    offs = [130, 130, 290]:

        line          0    1    2    3    4    5
        START_ROW     0  128  130  258  290  300
        GROUP         0    0    2    2    3    3
        FIRST_BLOCK   0    2    2    4    5    5
    """

    table: torch.Tensor
    rows: int
    groups: int

    @property
    def capacity(self) -> int:
        """The most blocks that any offsets can need."""
        return (self.rows + (BLOCK - 1) * (self.groups + 1)) // BLOCK

    @property
    def counter(self) -> torch.Tensor:
        """The last cell, which no group needs. A GEMM hands out its tiles by it, and leaves it at zero."""
        return self.table[-1, FIRST_BLOCK]

    def row_slices(self) -> list[slice]:
        """Each group's rows, without the tail. This waits for the device, so only references call it."""
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.ends().tolist()])))

    def block_slices(self) -> list[slice]:
        """Each group's blocks, without the tail. This waits for the device too."""
        bounds = self.table[: self.groups + 1, FIRST_BLOCK].tolist()
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))

    def ends(self) -> torch.Tensor:
        """The offsets, once clamped."""
        return self.table[:, START_ROW].index_select(0, self.table[1 : self.groups + 1, FIRST_BLOCK])

    def padded_ends(self) -> torch.Tensor:
        """Where each group would end if every block were full."""
        return self.table[1 : self.groups + 1, FIRST_BLOCK] * BLOCK


def check_offs(offs: torch.Tensor, rows: Shaped, groups: int | None) -> None:
    """Check all that can be known of group ends without reading them."""
    check_tensor("offs", offs, [torch.int32])
    check_shape("offs", offs, G=groups)
    check_device("offs", offs, rows.device)
    check_row_count(rows.shape[0], offs.shape[0])


def check_row_count(rows: int, groups: int) -> None:
    if rows + BLOCK * groups > MAX_ROWS:
        raise ValueError(f"rows + 128 * groups must be at most {MAX_ROWS}; got {rows} rows, {groups} groups")


def empty_blocks(offs: torch.Tensor, rows: int) -> RowBlocks:
    groups = offs.shape[0]
    # More than the blocks and more than the groups, each with a line to close the last.
    return RowBlocks(offs.new_empty((rows // BLOCK + groups + 3, 3)), rows, groups)


def group_bounds(offs: torch.Tensor, length: int) -> torch.Tensor:
    """0, the clamped ends, and `length`, which ends the tail."""
    ends = offs.long().clamp(0, length).cummax(0).values
    return torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), length)])


def pad_bounds(bounds: torch.Tensor, multiple: int) -> torch.Tensor:
    """The bounds if every group were padded to a multiple."""
    return torch.cat([bounds[:1], ((bounds.diff() + multiple - 1) // multiple).cumsum(0) * multiple])


def group_of_each(bounds: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each index below `length`, its group and its place in that group."""
    index = torch.arange(length, device=bounds.device)
    # Not on a slice of the bounds: on a GPU, Inductor's searchsorted ignores where a slice starts.
    group = torch.searchsorted(bounds, index, right=True) - 1
    return group, index - bounds[group]


def check_ends(offs: torch.Tensor, rows: int) -> None:
    """Only on the CPU, where reading them waits for nothing."""
    if not offs.is_cpu:
        return
    for index, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if end < start:
            raise ValueError(
                f"offs must hold group ends that never fall; got offs[{index}] = {end} after {start}"
            )
        if end > rows:
            raise ValueError(f"offs must not exceed the {rows} rows; got offs[{index}] = {end}")
