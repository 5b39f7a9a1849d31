"""wgrad's operands over all chunks, so that each weight's gradient is one GEMM, and is written once.

A chunk's rows are sorted by expert, but wgrad needs each expert's rows of all chunks side by side. The unit
that moves is a row in bfloat16, and a row block, which is a K-block, in the blockwise formats. With two
experts, a and b:

    chunk 0   a0 a1 b0        targets   0 1 3
    chunk 1   a2 b1 b2        targets   2 4 5
    joined    a0 a1 a2 b0 b1 b2

The kernels that cast row block i into K-block i skip empty blocks. So they need no copy, given a table in
which the other chunks' blocks are empty: for chunk 1, `- - a2 - b1 b2`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.core.formats import BLOCK, FORMATS
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, as_bf16, empty_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.dispatcher import used_rows
from narrowgauge.quant.blockwise.cast import recast_fp8
from narrowgauge.quant.operands import empty_operand
from narrowgauge.quant.recipe import Formats
from narrowgauge.runtime.op import SHAPES_ONLY
from narrowgauge.runtime.plans import opaque


class SpreadBlocks(RowBlocks):
    """A chunk's blocks, numbered as the joined ones. It serves casts only: FIRST_BLOCK means nothing."""

    @property
    def capacity(self) -> int:
        return self.table.shape[0] - 1


class Share(NamedTuple):
    """One chunk's place in the joined operands."""

    own: RowBlocks
    spread: RowBlocks  # only blockwise formats use it
    joined: RowBlocks  # wgrad's
    targets: Tensor  # rising. Those of unused rows or blocks are past the end
    backend: str

    def empty(self, formats: Formats, width: int) -> Operand:
        """A joined colwise operand."""
        if formats.is_blockwise:
            height = FORMATS[formats.colwise or formats.rowwise].height
            return empty_blockwise(self.targets, 1, width, self.joined.rows, height)
        rows = self.targets.new_empty((self.joined.rows, width), dtype=torch.bfloat16)
        return as_bf16(rows)._replace(transposed=True)

    def place(self, own: Operand, joined: Operand) -> None:
        """Copy in the chunk's own colwise operand."""
        scatter, targets = kernels(self.backend).scatter_rows, self.targets
        if not joined.is_blockwise:
            return scatter(own.data, targets, joined.data)
        scatter(own.data.view(torch.uint8).flatten(1), targets, joined.data.view(torch.uint8).flatten(1))
        scatter(own.scale.flatten(1), targets, joined.scale.flatten(1))

    def transpose(self, rowwise: Operand, joined: Operand, formats: Formats, rule: str) -> None:
        """The same, from the chunk's rowwise operand."""
        if not formats.is_blockwise:
            return self.place(rowwise, joined)
        if self.backend != "reference":
            return recast_fp8(rowwise, joined, self.spread, rule, self.backend)
        # The reference writes every K-block.
        shape = (self.own.rows, joined.data.shape[2])
        own = empty_operand(self.targets, shape, formats, self.own, colwise=True)
        recast_fp8(rowwise, own, self.own, rule, self.backend)
        self.place(own, joined)


def plan_shares(
    offs: Tensor, blocks: Sequence[RowBlocks], whole: RowBlocks, is_blockwise: bool, backend: str
) -> list[Share]:
    """`offs` has a row for each chunk's `blocks`. `whole` is of their sum."""
    chunks, room = len(blocks), blocks[0].capacity if is_blockwise else blocks[0].rows
    targets = offs.new_empty((chunks, room), dtype=torch.int64)
    # On a fake, filling them would fix the number of rows in a compiled graph.
    fill: Callable[..., object] = opaque if backend != SHAPES_ONLY else lambda *_: None
    if not is_blockwise:
        fill(_place_rows, offs, targets)
        return [Share(own, own, whole, targets[index], backend) for index, own in enumerate(blocks)]
    ends = offs.new_empty(offs.shape[1])
    spread = [own.table.new_empty((chunks * room + 1, own.table.shape[1])) for own in blocks]
    fill(_place_blocks, offs, [own.table for own in blocks], targets, ends, spread)
    joined = plan_blocks(ends, chunks * room * BLOCK, backend, used_rows(ends))
    return [
        Share(own, SpreadBlocks(spread[index], own.rows, own.groups), joined, targets[index], backend)
        for index, own in enumerate(blocks)
    ]


def _place_rows(offs: Tensor, targets: Tensor) -> None:
    _fill_targets(pad(offs, (1, 0)).diff(), targets)


def _place_blocks(
    offs: Tensor, tables: Sequence[Tensor], targets: Tensor, ends: Tensor, spread: Sequence[Tensor]
) -> None:
    """Fills `targets`, the joined groups' `ends`, and each chunk's `spread` table."""
    counts = (pad(offs, (1, 0)).diff() + BLOCK - 1) // BLOCK
    _fill_targets(counts, targets)
    ends.copy_(counts.sum(0).cumsum(0) * BLOCK)
    # Each line is that of the chunk's next block, so a block that is not the chunk's ends where it starts.
    lines = torch.searchsorted(
        targets, torch.arange(len(spread[0]), device=offs.device).repeat(len(spread), 1)
    )
    for table, own_lines, out in zip(tables, lines, spread, strict=True):
        torch.index_select(table, 0, own_lines, out=out)


def _fill_targets(counts: Tensor, targets: Tensor) -> None:
    """From each chunk's count of units for each expert."""
    (chunks, experts), room = counts.shape, targets.shape[1]
    own_ends, joined_ends = counts.cumsum(1), counts.T.flatten().cumsum(0).view(experts, chunks).T
    unit = torch.arange(room, device=counts.device).repeat(chunks, 1)
    expert = torch.searchsorted(own_ends, unit, right=True)
    shifts = pad(joined_ends - own_ends, (0, 1), value=chunks * room)
    torch.clamp(unit + shifts.gather(1, expert), max=chunks * room, out=targets)
