import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from narrowgauge.core import group_kernels, groups, row_blocks
from narrowgauge.core.groups import FIRST_BLOCK, GROUP, START_ROW


def expected_blocks(ends, rows):
    """(group, start) of every block, after clamping each end to [the one before, rows]."""
    bounds = [*itertools.accumulate([0, *ends], lambda before, end: min(max(before, end), rows)), rows]
    return [
        (g, row)
        for g, (start, end) in enumerate(itertools.pairwise(bounds))
        for row in range(start, end, 128)
    ]


@pytest.mark.parametrize(
    "fill_table", [row_blocks.fill_table, group_kernels.fill_table], ids=["reference", "kernel"]
)
@settings(max_examples=25)
@given(ends=st.lists(st.integers(-50, 900), max_size=7), rows=st.integers(0, 800), ordered=st.booleans())
@example(ends=[2**31 - 1, -(2**31)], rows=300, ordered=False)
@example(ends=list(range(1, 128)), rows=128, ordered=True)
@example(ends=[index * 3 // 2 for index in range(128)], rows=400, ordered=True)
@example(ends=[*[0] * 126, 200, 100, 150, 330], rows=400, ordered=False)
def test_any_offsets_give_a_table_that_covers_each_row_once(
    fill_table, ends, rows, ordered, device, dirty_memory
):
    ends = sorted(ends) if ordered else ends
    offs = torch.tensor(ends, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    blocks = groups.empty_blocks(offs, rows)
    fill_table(offs, blocks)

    want = expected_blocks(ends, rows)
    unused = len(blocks.table) - len(want)
    assert len(want) <= blocks.capacity < len(blocks.table)
    assert blocks.table[:, START_ROW].tolist() == [row for _, row in want] + [rows] * unused
    assert blocks.table[:, GROUP].tolist() == [group for group, _ in want] + [len(ends)] * unused
    assert blocks.table[:, FIRST_BLOCK].tolist() == [
        sum(g < i for g, _ in want) for i in range(len(blocks.table) - 1)
    ] + [0]


def test_capacity_is_reached_by_the_worst_offsets():
    blocks = row_blocks.plan_blocks(torch.tensor([1, 130, 131], dtype=torch.int32), 132, "reference")
    assert blocks.table[4, FIRST_BLOCK] == blocks.capacity == 5
