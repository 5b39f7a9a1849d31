"""NVFP4's values in bfloat16, without the codes: the cast and its inverse, in registers.

They are exact there while the second scale stays apart, for a GEMM's epilogue.
"""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS, ceil_div
from narrowgauge.quant.micro.amax import power_of_row
from narrowgauge.quant.micro.cast import ROW_BOUND
from narrowgauge.quant.micro.rules import CastConfig, TensorScales, choose_nvfp4, tensor_scales
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

_LENGTH, _ROW_BOUND = tl.constexpr(FORMATS["nvfp4"].length), tl.constexpr(ROW_BOUND)
_WEIGHT_TILE, _ROW_TILE = (8, 256), (8, 256)


@triton.jit
def _round_tile(values: tl.tensor, scales: TensorScales, CONFIG: tl.constexpr) -> tl.tensor:
    blocks = tl.reshape(values, (values.shape[0], values.shape[1] // _LENGTH, _LENGTH))
    amax = tl.max(elements.magnitude_bits(blocks), 2).to(tl.float32, bitcast=True)
    code, factor = choose_nvfp4(amax, 6.0, scales, False, CONFIG)
    nearest = elements.nearest_e2m1(tl.minimum(tl.abs(blocks) * factor[:, :, None], 6.0))
    scale = elements.decode(code, "e4m3", CONFIG.native)
    return tl.reshape(elements.with_sign_of(nearest, blocks) * scale[:, :, None], values.shape)


@triton.jit(do_not_specialize=["amax", "decode_scale"])
def round_micro_weights(
    x: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    amax: tl.tensor,
    out: tl.tensor,
    decode_scale: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(height, BLOCK_M), tl.cdiv(width, BLOCK_N)
    matrix, tile = (
        tl.program_id(0) // (row_tiles * column_tiles),
        tl.program_id(0) % (row_tiles * column_tiles),
    )
    matrix = matrix.to(tl.int64)
    row = (tile // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = (tile % column_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (row < height) & (column < width)
    values = tl.load(
        x + matrix * matrix_stride + row * row_stride + column * column_stride, inside, other=0.0
    )
    scales = tensor_scales(tl.load(amax + matrix), CONFIG)
    tl.store(decode_scale + matrix, scales.decode, tile == 0)
    values = _round_tile(values.to(CONFIG.via).to(tl.float32), scales, CONFIG)
    tl.store(out + (matrix * height + row) * width + column, values.to(tl.bfloat16), inside)


@triton.jit(do_not_specialize=["decode_scale", "groups", "height"])
def round_micro_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    out: tl.tensor,
    decode_scale: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """The second read of a row finds it in the cache."""
    scales = tensor_scales(tl.cast(_ROW_BOUND, tl.int32), CONFIG)
    if tl.program_id(0) == 0:
        for first in range(0, groups, BLOCK_N):
            group = first + tl.arange(0, BLOCK_N)
            tl.store(decode_scale + group, scales.decode, group < groups)
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lane = tl.arange(0, BLOCK_N).to(tl.int64)[None, :]
    x, largest = x + row * row_stride, tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for first in range(0, width, BLOCK_N):
        values = tl.load(
            x + (first + lane) * column_stride, (row < height) & (first + lane < width), other=0.0
        )
        largest = tl.maximum(largest, elements.finite_magnitude_bits(values.to(CONFIG.via).to(tl.float32)))
    power, factor = power_of_row(tl.max(largest, 1)[:, None])
    for first in range(0, width, BLOCK_N):
        inside = (row < height) & (first + lane < width)
        values = tl.load(x + (first + lane) * column_stride, inside, other=0.0)
        rounded = _round_tile(values.to(CONFIG.via).to(tl.float32) * factor, scales, CONFIG)
        tl.store(out + row * width + first + lane, (rounded * power).to(tl.bfloat16), inside)


def round_weights(
    x: torch.Tensor,
    amax: torch.Tensor,
    rule: str,
    via: torch.dtype,
    out: torch.Tensor,
    decode_scale: torch.Tensor,
) -> None:
    matrices, height, width = x.shape
    programs = matrices * ceil_div(height, _WEIGHT_TILE[0]) * ceil_div(width, _WEIGHT_TILE[1])
    arguments = (x, *x.stride(), amax, out, decode_scale, height, width)
    launch(x.device, Launch(round_micro_weights, programs, arguments, (*_WEIGHT_TILE, _config(x, rule, via))))


def round_rows(x: torch.Tensor, rule: str, out: torch.Tensor, decode_scale: torch.Tensor) -> None:
    # wgrad reads the scales even if there are no rows.
    programs = x.shape[0] // _ROW_TILE[0] + 1
    arguments = (x, *x.stride(), out, decode_scale, decode_scale.shape[0], *x.shape)
    constants = (*_ROW_TILE, _config(x, rule, torch.bfloat16))
    launch(x.device, Launch(round_micro_rows, programs, arguments, constants))


def _config(x: torch.Tensor, rule: str, via: torch.dtype) -> CastConfig:
    native = elements.writes_fp8(x.device)
    return CastConfig("e2m1", _LENGTH.value, rule, "amax", native, False, TRITON_DTYPES[via], False)
