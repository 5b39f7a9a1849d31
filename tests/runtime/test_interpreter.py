"""An operation that the interpreter replays takes nothing from the data of its first call."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are not interpreted")


@triton.jit
def fall_back(x, out, is_read, other):
    tl.store(out, tl.load(x, is_read != 0, other))


@triton.jit
def subtract(x, out):
    lane = tl.arange(0, 2)
    first, second = tl.load(x + lane), tl.load(x + 2 + lane)
    tl.store(out + lane, first - first)
    tl.store(out + 2 + lane, first - second)


@triton.jit
def latest(earlier, later):
    return tl.where(later == 0, earlier, later)


@triton.jit
def fill_gaps(x, out, count):
    lane = tl.arange(0, 1024)
    filled = tl.associative_scan(tl.load(x + lane, lane % 3 != 1, 0), 0, latest)
    tl.store(out + lane, filled, lane < count)


def test_a_fallback_of_zero_is_not_taken_for_none():
    x, out = torch.ones(1, dtype=torch.int16), torch.ones(1, dtype=torch.int16)
    for other in (0, 7):
        fall_back[(1,)](x, out, 0, other)
        assert out.item() == other


def test_operands_that_were_once_the_same_may_differ():
    x, out = torch.tensor([5, 7, 1, 2], dtype=torch.float64), torch.ones(4, dtype=torch.float64)
    subtract[(1,)](x, out)
    assert out.tolist() == [0, 0, 4, 5]


def test_large_blocks_keep_their_masks_and_scans_their_order():
    x, out = torch.arange(1024, 0, -1), torch.full((1024,), -1)
    fill_gaps[(1,)](x, out, 1000)
    assert out.tolist() == [1024 - i + (i % 3 == 1) for i in range(1000)] + [-1] * 24
