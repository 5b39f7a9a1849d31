"""Exchange blockwise FP8 tensors between all ranks, and decode them.

With W ranks, `local_y` is (W, M, N) in float8_e4m3fn, and `local_s` is (W, M N / block_size) in float32.
Slice d of both is meant for rank d. They come from a real cast: each scale is its block's largest magnitude
over 448. With both flattened, element i decodes to `float32(y[i]) * s[i // block_size]`.

Rank r returns (W, M, N) in float32, whose slice j is the decoded slice r of rank j. The reference decodes
first and sends float32. A solution may send the bytes and scales, about a quarter as much.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._fp8_blocks import decode_blocks, draw_blocks, encode_blocks
from narrowgauge.suite.problems._joins import swapped


def reference(local_y: Tensor, local_s: Tensor, block_size: int = 128) -> Tensor:
    return swapped(decode_blocks(local_y, local_s, block_size))


def inputs(draw: Draw) -> tuple[Tensor, Tensor, int]:
    rows, columns = draw.pick(tiny=(19, 384), realistic=(16384 // draw.ranks, 7168))
    codes, scales = encode_blocks(draw_blocks(draw, draw.ranks * rows, columns, 128), 128)
    return codes.view(draw.ranks, rows, columns), scales.view(draw.ranks, -1), 128
