"""The passes in portable Triton. `Kernels` describes each function."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div
from narrowgauge.optim.kernels import TILE, Descent, Momentum, count_tiles
from narrowgauge.runtime.launch import Launch, launch

_BLOCK_M, _BLOCK_N = map(tl.constexpr, TILE)
_CHUNK = tl.constexpr(TILE[0] * TILE[1])
_WARPS = 8
# Every program of a matrix adds up all its squares, so there must not be too many.
_MAX_NORMALIZERS = 1024


@triton.jit
def _locate(index: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix, rows and columns."""
    row_tiles, column_tiles = tl.cdiv(rows, _BLOCK_M), tl.cdiv(columns, _BLOCK_N)
    tile_row, tile = index // column_tiles, index % column_tiles
    row = (tile_row % row_tiles).to(tl.int64) * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    return (
        (tile_row // row_tiles).to(tl.int64),
        row,
        tile.to(tl.int64) * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :],
    )


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """As torch's, which is exact at both ends."""
    return tl.where(weight < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@triton.jit
def stage_matrices(
    x: tl.tensor,
    stride_x_batch: tl.tensor,
    stride_xm: tl.tensor,
    stride_xn: tl.tensor,
    buffer: tl.tensor,
    stride_buffer_batch: tl.tensor,
    stride_buffer_m: tl.tensor,
    stride_buffer_n: tl.tensor,
    staged: tl.tensor,
    sum_squares: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    momentum: tl.tensor,
    complement: tl.tensor,
    NESTEROV: tl.constexpr,
) -> None:
    # Backwards, so that normalizing starts with what is still in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    matrix, row, column = _locate(index, padded_rows, padded_columns)
    mask = (row < rows) & (column < columns)
    values = tl.load(x + matrix * stride_x_batch + row * stride_xm + column * stride_xn, mask, other=0.0).to(
        tl.float32
    )
    if buffer is not None:
        buffer += matrix * stride_buffer_batch + row * stride_buffer_m + column * stride_buffer_n
        average = _lerp(tl.load(buffer, mask, other=0.0).to(tl.float32), values, complement)
        average = average.to(buffer.dtype.element_ty)
        tl.store(buffer, average, mask)
        values = _lerp(values, average.to(tl.float32), momentum) if NESTEROV else average.to(tl.float32)
    rounded = values.to(tl.bfloat16)
    if staged is not None:
        padded = (row < padded_rows) & (column < padded_columns)
        tl.store(staged + (matrix * padded_rows + row) * padded_columns + column, rounded, padded)
    wide = rounded.to(tl.float32).to(tl.float64)
    tl.store(sum_squares + index, tl.sum(wide * wide))


@triton.jit(do_not_specialize=["tiles", "programs"])
def normalize_matrices(
    staged: tl.tensor,
    sum_squares: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    elements: tl.tensor,
    tiles: tl.tensor,
    programs: tl.tensor,
) -> None:
    matrix, lane = (tl.program_id(0) // programs).to(tl.int64), tl.arange(0, 256)
    totals = tl.zeros([256], tl.float64)
    for first in range(0, tiles, 256):
        totals += tl.load(sum_squares + matrix * tiles + first + lane, first + lane < tiles, other=0.0)
    total = tl.sum(totals)
    # The factor itself may be outside float32's range, but its root is not.
    root = tl.where(total == 0, 0.0, tl.sqrt(norm / tl.sqrt(total))).to(tl.float32)
    for chunk in range(tl.program_id(0) % programs, tl.cdiv(elements, _CHUNK), programs):
        index = tl.cast(chunk, tl.int64) * _CHUNK + tl.arange(0, _CHUNK)
        values = tl.load(staged + matrix * elements + index, index < elements).to(tl.float32) * root * root
        tl.store(out + matrix * elements + index, values.to(out.dtype.element_ty), index < elements)


@triton.jit
def apply_matrices(
    result: tl.tensor,
    target: tl.tensor,
    stride_target_batch: tl.tensor,
    stride_target_m: tl.tensor,
    stride_target_n: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    scale: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    LOADS_LR: tl.constexpr,
) -> None:
    matrix, row, column = _locate(tl.program_id(0), rows, columns)
    mask = (row < rows) & (column < columns)
    values = (
        tl.load(result + (matrix * padded_rows + row) * padded_columns + column, mask).to(tl.float32) * scale
    )
    target += matrix * stride_target_batch + row * stride_target_m + column * stride_target_n
    if lr is not None:
        rate = tl.load(lr).to(tl.float32) if LOADS_LR else lr
        values = tl.load(target, mask).to(tl.float32) * (1 - rate * weight_decay) - rate * values
    tl.store(target, values.to(target.dtype.element_ty), mask)


@triton.jit
def scale_gradient(gradient: tl.tensor, factor: tl.tensor, count: tl.tensor) -> None:
    value = tl.load(factor)
    if value != 1:
        index = tl.program_id(0).to(tl.int64) * _CHUNK + tl.arange(0, _CHUNK)
        scaled = tl.load(gradient + index, index < count).to(tl.float32) * value
        tl.store(gradient + index, scaled.to(gradient.dtype.element_ty), index < count)


def scale_unless_one(gradient: Tensor, factor: Tensor) -> None:
    """For clipping a dense gradient in place. A factor of 1 moves no memory."""
    count = gradient.numel()
    programs = ceil_div(count, _CHUNK.value)
    launch(gradient.device, Launch(scale_gradient, programs, (gradient, factor, count), (), _WARPS))


def stage(
    x: Tensor, buffer: Tensor | None, momentum: Momentum | None, staged: Tensor | None, sum_squares: Tensor
) -> None:
    value, nesterov = momentum or (0.0, False)
    arguments = (
        *(x, *x.stride(), buffer, *((0, 0, 0) if buffer is None else buffer.stride())),
        *(staged, sum_squares, *x.shape[1:], *(x if staged is None else staged).shape[1:], value, 1 - value),
    )
    launch(x.device, Launch(stage_matrices, sum_squares.numel(), arguments, (nesterov,), _WARPS))


def normalize(staged: Tensor, sum_squares: Tensor, norm: float, out: Tensor) -> None:
    matrices, tiles = sum_squares.shape
    programs = min(tiles, _MAX_NORMALIZERS)
    arguments = (staged, sum_squares, out, norm, staged.numel() // matrices, tiles, programs)
    launch(out.device, Launch(normalize_matrices, matrices * programs, arguments, (), _WARPS, stages=1))


def apply(result: Tensor, scale: float, descent: Descent | None, target: Tensor) -> None:
    lr, weight_decay = descent or (None, 0.0)
    matrices, rows, columns = target.shape
    arguments = (result, target, *target.stride(), rows, columns, *result.shape[1:], scale, lr, weight_decay)
    programs = matrices * count_tiles(rows, columns)
    launch(target.device, Launch(apply_matrices, programs, arguments, (isinstance(lr, Tensor),), _WARPS))
