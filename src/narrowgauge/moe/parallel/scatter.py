"""The copy of a chunk's rows to their places among all chunks'."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.moe.kernels.gathers import count_tiles
from narrowgauge.runtime.launch import Launch, launch

_TILE = (16, 512)


@triton.jit(do_not_specialize=["targets", "rows", "out_rows"])
def scatter_chunk_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    out_rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, BLOCK_N)
    row = (tl.program_id(0) // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    target = tl.load(targets + row, row < rows, other=-1)
    inside = (target >= 0) & (target < out_rows) & (column < width)
    tl.store(out + target * width + column, tl.load(x + row * row_stride + column, inside), inside)


def scatter_rows(x: Tensor, targets: Tensor, out: Tensor) -> None:
    """`out[targets] = x`, for the targets that exist. `out` is dense, and so is each row of x."""
    arguments = (x, x.stride(0), targets, out, x.shape[0], *out.shape)
    launch(x.device, Launch(scatter_chunk_rows, count_tiles(x.shape, _TILE), arguments, _TILE))
