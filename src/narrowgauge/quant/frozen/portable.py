"""Frozen weights' operands in Triton: one program for each 128x128 tile of the stored matrices."""

import torch
import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS, ceil_div
from narrowgauge.core.group_kernels import BLOCK, first_block
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.blockwise.portable import measure_rows
from narrowgauge.quant.blockwise.rules import choose_scale
from narrowgauge.quant.blockwise.tiling import Span, Target, locate, row_index, target_arguments, with_rows
from narrowgauge.quant.frozen import Frozen, folding_rule
from narrowgauge.quant.powers import choose_power
from narrowgauge.runtime.launch import TRITON_DTYPES, Launch, launch

_WARPS = 4


@triton.jit(do_not_specialize=["decode_scale", "stride_s_group", "stride_second", "matrices", "row_tiles"])
def convert_frozen_tiles(
    data: tl.tensor,
    stride_group: tl.tensor,
    stride_line: tl.tensor,
    stride_byte: tl.tensor,
    scales: tl.tensor,
    stride_s_group: tl.int64,
    stride_s_line: tl.tensor,
    stride_s_block: tl.tensor,
    decode_scale: tl.tensor,
    stride_second: tl.int64,
    out: tl.tensor,
    out_scales: tl.tensor,
    table: tl.tensor,
    matrices: tl.tensor,
    lines: tl.tensor,
    size: tl.tensor,
    row_tiles: tl.tensor,
    ELEMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    READS_FP8: tl.constexpr,
    RULE: tl.constexpr,
    TRANSPOSES: tl.constexpr,
) -> None:
    """To blockwise FP8 if there are `out_scales`, and else to bfloat16. A line has `size` bytes."""
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "e2m1" else 1
    rowwise, colwise, _ = locate(None, None, matrices, lines, size * PER_BYTE, row_tiles)
    group = rowwise.matrix
    if first_block(table, group) == first_block(table, group + 1):
        return
    lane, block = tl.arange(0, BLOCK), tl.arange(0, BLOCK // LENGTH)[None, :]
    line, has_line = rowwise.first + lane[:, None], lane[:, None] < rowwise.count
    byte = rowwise.k_block * (BLOCK // PER_BYTE) + tl.arange(0, BLOCK // PER_BYTE)[None, :]
    data += group * stride_group + line * stride_line + byte.to(tl.int64) * stride_byte
    codes = tl.load(data, has_line & (byte < size), other=0)
    scales += group * stride_s_group + (colwise.first // LENGTH) * stride_s_block

    if HEIGHT == BLOCK and out_scales is not None:
        scale = tl.load(scales + (rowwise.first // BLOCK) * stride_s_line)
    else:
        scales += (line // HEIGHT) * stride_s_line + block.to(tl.int64) * stride_s_block
        stored = tl.load(scales, has_line & (block * LENGTH < colwise.count), other=0)
        if LENGTH == 32:
            stored = elements.decode_e8m0(stored)
        elif LENGTH == 16:
            stored = elements.decode(stored, "e4m3", READS_FP8)
        if decode_scale is not None:
            stored *= tl.load(decode_scale + group * stride_second)
        values = tl.reshape(elements.decode(codes, ELEMENT, READS_FP8), (BLOCK, BLOCK // LENGTH, LENGTH))
        values = tl.reshape(values * stored[:, :, None], (BLOCK, BLOCK))
        if out_scales is None:
            out += (group * lines + line) * (size * PER_BYTE) + colwise.first + lane[None, :]
            has_column = colwise.first + lane[None, :] < size * PER_BYTE
            tl.store(out, values.to(tl.bfloat16), has_line & has_column)
        else:
            codes, scale = _fold_tile(values, RULE, out.dtype.element_ty.is_fp8())

    if out_scales is not None:
        _store_tile(codes, scale, out, out_scales, colwise if TRANSPOSES else rowwise, TRANSPOSES)


@triton.jit(do_not_specialize=["row_scales", "rowwise_rows", "matrices", "row_tiles"])
def round_and_fold_tiles(
    weight: tl.tensor,
    stride_group: tl.tensor,
    stride_line: tl.tensor,
    stride_column: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    rowwise_rows: tl.tensor,
    columns: tl.tensor,
    column_scales: tl.tensor,
    routed: tl.tensor,
    matrices: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    row_tiles: tl.tensor,
    VIA: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """The MXFP4 values stay in registers. A square block's bytes serve both of its operands."""
    rowwise, colwise, _ = locate(None, None, matrices, lines, length, row_tiles)
    if routed is not None:  # noqa: SIM102
        if first_block(routed, rowwise.matrix) == first_block(routed, rowwise.matrix + 1):
            return
    line, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    weight += rowwise.matrix * stride_group + (rowwise.first + line) * stride_line
    is_inside = (line < rowwise.count) & (column < colwise.count)
    values = tl.load(weight + (colwise.first + column) * stride_column, is_inside, other=0.0)
    blocks = tl.reshape(values.to(VIA).to(tl.float32), (BLOCK, BLOCK // 32, 32))
    amax = tl.max(elements.magnitude_bits(blocks), 2).to(tl.float32, bitcast=True)
    code, factor = choose_power(amax, "e2m1", "rceil")
    rounded = elements.nearest_e2m1(tl.minimum(tl.abs(blocks) * factor[:, :, None], 6.0))
    blocks = elements.with_sign_of(rounded, blocks) * elements.decode_e8m0(code)[:, :, None]
    codes, scale = _fold_tile(tl.reshape(blocks, (BLOCK, BLOCK)), "mxfp8", NATIVE)
    if rows is not None:
        _store_tile(codes, scale, rows, row_scales, with_rows(rowwise, rowwise_rows), False)
    if columns is not None:
        _store_tile(codes, scale, columns, column_scales, colwise, True)


@triton.jit
def _fold_tile(values: tl.tensor, RULE: tl.constexpr, NATIVE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    values, amax = measure_rows(values, RULE)
    scale, factor = choose_scale(tl.max(amax, 0).to(tl.float32, bitcast=True), RULE)
    return elements.encode(values * factor, "e4m3", NATIVE), scale


@triton.jit
def _store_tile(
    codes: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    span: Span,
    TRANSPOSES: tl.constexpr,
) -> None:
    lane = tl.arange(0, BLOCK)
    if TRANSPOSES:
        row, element = lane[None, :], lane[:, None]
    else:
        row, element = lane[:, None], lane[None, :]
    target = Target(out, scales, BLOCK, True)
    tl.store(scales + row_index(target, span, 0, BLOCK), scale)
    out += row_index(target, span, 0, 1) * BLOCK
    tl.store(out + row * BLOCK + element, codes.to(out.dtype.element_ty, bitcast=True), row < span.count)


def round_and_fold(
    weight: torch.Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    via: torch.dtype,
    routed: RowBlocks | None,
) -> None:
    matrices, lines, length = weight.shape
    row_tiles = ceil_div(lines, BLOCK.value)
    arguments = (
        *(weight, *weight.stride()),
        *target_arguments(rowwise, colwise),
        *(None if routed is None else routed.table, *weight.shape, row_tiles),
    )
    constants = (TRITON_DTYPES[via], elements.writes_fp8(weight.device))
    programs = matrices * row_tiles * ceil_div(length, BLOCK.value)
    launch(weight.device, Launch(round_and_fold_tiles, programs, arguments, constants, 2 * _WARPS))


def fold(weight: Frozen, target: Operand, blocks: RowBlocks, transposes: bool) -> None:
    _launch(weight, elements.for_writing(target.data), target.scale, blocks, transposes)


def decode(weight: Frozen, out: torch.Tensor, blocks: RowBlocks) -> None:
    _launch(weight._replace(decode_scale=None), out, None, blocks, False)


def _launch(
    weight: Frozen, out: torch.Tensor, out_scales: torch.Tensor | None, blocks: RowBlocks, transposes: bool
) -> None:
    data, scale, second, format = weight.data, weight.scale, weight.decode_scale, weight.format
    spec, (matrices, lines, length) = FORMATS[format], weight.stored_shape
    row_tiles = ceil_div(lines, BLOCK.value)
    arguments = (
        *(data, *data.stride(), scale, *scale.stride(), second, 0 if second is None else second.stride(0)),
        *(out, out_scales, blocks.table, *data.shape, row_tiles),
    )
    reads_fp8, rule = elements.reads_fp8(data.device), folding_rule(format)
    constants = (spec.element.name, spec.height, spec.length, reads_fp8, rule, transposes)
    programs = matrices * row_tiles * ceil_div(length, BLOCK.value)
    launch(data.device, Launch(convert_frozen_tiles, programs, arguments, constants, _WARPS))
