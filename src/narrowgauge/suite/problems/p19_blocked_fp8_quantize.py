"""Cast each rank's tensor to FP8 in blocks, and gather the elements and scales of all ranks.

`local_tensor` is (M, N) in bfloat16, and `block_size` divides N. A block is `block_size` consecutive elements
of a row. In float32, its scale is `s = max(abs(x)) / 448`, and its elements are `x / s` rounded to the
nearest float8_e4m3fn, ties to even. A block of zeros has the scale 0 and stays zeros.

With W ranks, every rank returns `(y, s)`, with the ranks' rows in rank order: y is (W M, N) in
float8_e4m3fn, and s is (W M, N / block_size) in float32. Every element of y must be exact. No input lies so
near a tie that an approximate float32 division would round it the other way.
"""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._fp8_blocks import draw_blocks, encode_blocks, scale_blocks
from narrowgauge.suite.problems._joins import joined


def reference(local_tensor: Tensor, block_size: int = 128) -> tuple[Tensor, Tensor]:
    codes, scales = encode_blocks(local_tensor, block_size)
    return joined(codes, 0), joined(scales, 0)


def inputs(draw: Draw) -> tuple[Tensor, int]:
    x = draw_blocks(draw, *draw.pick(tiny=(37, 384), realistic=(8192, 7168)), 128)
    x[1, 128:256] = 0
    values, _ = scale_blocks(x, 128)
    below, above = ((values * nudge).to(torch.float8_e4m3fn) for nudge in (1 - 1e-5, 1 + 1e-5))
    return x.masked_fill(below.view(torch.uint8) != above.view(torch.uint8), 0), 128


RULES = Rules(truth=reference, tolerances={0: 0.0, 1: 1e-6})
