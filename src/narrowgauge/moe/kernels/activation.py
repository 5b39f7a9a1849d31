"""The activation times each row's routing weight, and the gradients of both."""

import functools
import math
import types
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core import elements
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.moe import activations
from narrowgauge.moe.activations import Activation, split
from narrowgauge.moe.kernels import Preact
from narrowgauge.moe.kernels.gathers import count_tiles
from narrowgauge.quant.blockwise.portable import cast_rows
from narrowgauge.quant.blockwise.tiling import Span, Target
from narrowgauge.runtime.launch import Launch, launch

_FORWARD_BLOCK_M, _BACKWARD_BLOCK_M = 32, 16
_BIAS_BLOCK_M = tl.constexpr(64)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """`exp` and `/` would spend five more instructions on subnormals, which the sum cannot be."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@functools.cache
def _compile(function: Any) -> Any:
    """One of `activations`' functions, with Triton's names in place of torch's."""
    names = {
        "__name__": function.__module__,
        "ops": tl,
        "sigmoid": sigmoid,
        "Tensor": tl.tensor,
        "Any": tl.tensor,
    }
    return triton.jit(types.FunctionType(function.__code__, names))


gated = _compile(activations.gated)


def constants(activation: Activation, preact: Preact) -> tuple[object, ...]:
    """INTERLEAVED, FUNCTION, LIMIT, ALPHA and UP_OFFSET."""
    function, interleaved = (
        _compile(activations.FUNCTIONS[activation.function]),
        activation.interleaved and len(preact) == 1,
    )
    return interleaved, function, activation.limit, activation.alpha, activation.up_offset


def pointers(activation: Activation, preact: Preact) -> tuple[Tensor, Tensor | None]:
    """To the gate and to up. Interleaved, both are read through the first."""
    return (preact[0], None) if activation.interleaved and len(preact) == 1 else split(activation, preact)


@triton.jit
def differentiate(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    weight: tl.tensor,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of gate and up, the terms of the weight's gradient, and the forward result."""
    f, u, slope, by_up = gated(gate, up, FUNCTION, LIMIT, ALPHA, UP_OFFSET)
    weighted, unweighted = grad * weight, f * u
    return weighted * u * slope, weighted * by_up, grad * unweighted, unweighted * weight


@triton.jit
def _locate(
    rows: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor, tl.tensor]:
    """This program's span, its rows and columns, and which of their elements exist."""
    k_blocks = tl.cdiv(width, BLOCK)
    k_block, first = tl.program_id(0) % k_blocks, (tl.program_id(0) // k_blocks).to(tl.int64) * BLOCK_M
    row, column = first + tl.arange(0, BLOCK_M)[:, None], k_block * BLOCK + tl.arange(0, BLOCK)[None, :]
    span = Span(first * 0, first * 0 + 1, k_block, k_blocks, first, rows - first, rows)
    return span, row, column, (row < rows) & (column < width)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def _pairs(span: Span, row: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tile's interleaved gates and ups, and which exist. They move as whole vectors."""
    column = 2 * span.k_block * BLOCK + tl.arange(0, 2 * BLOCK)[None, :]
    return row * stride + column, (row < span.rows) & (column < stride)


@triton.jit
def _read_pairs(
    preact: tl.tensor, span: Span, row: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    offsets, inside = _pairs(span, row, stride)
    return tl.split(tl.reshape(_read(preact + offsets, inside), (row.shape[0], BLOCK, 2)))


@triton.jit(do_not_specialize=["row_weights", "used", "rows"])
def weighted_activation(
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    RULE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    span, row, column, inside = _locate(rows, width, BLOCK_M)
    if used is not None and span.first >= tl.load(used):
        return
    if INTERLEAVED:
        gate, up = _read_pairs(gates, span, row, stride)
    else:
        gate = _read(gates + row * stride + column, inside)
        up = None if ups is None else _read(ups + row * stride + column, inside)
    f, u, _, _ = gated(gate, up, FUNCTION, LIMIT, ALPHA, UP_OFFSET)
    values = f * u * _read(row_weights + row, row < rows)
    if out_scales is None:
        tl.store(out + row * width + column, values.to(out.dtype.element_ty), inside)
    else:
        cast_rows(values, Target(out, out_scales, 1, True), span, RULE)


@triton.jit(do_not_specialize=["row_weights", "weight_terms", "used", "rows"])
def weighted_activation_backward(
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.tensor,
    row_weights: tl.tensor,
    dgates: tl.tensor,
    dups: tl.tensor,
    weight_terms: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
) -> None:
    span, row, column, inside = _locate(rows, width, BLOCK_M)
    if used is not None and span.first >= tl.load(used):
        return
    narrow, wide = row * width + column, row * stride + column
    if INTERLEAVED:
        gate, up = _read_pairs(gates, span, row, stride)
    else:
        gate = _read(gates + wide, inside)
        up = None if ups is None else _read(ups + wide, inside)
    grad, weight = _read(grads + narrow, inside), _read(row_weights + row, row < rows)
    dgate, dup, terms, values = differentiate(grad, gate, up, weight, FUNCTION, LIMIT, ALPHA, UP_OFFSET)
    DTYPE: tl.constexpr = gates.dtype.element_ty
    if INTERLEAVED:
        offsets, both_inside = _pairs(span, row, stride)
        tl.store(
            dgates + offsets, tl.reshape(tl.join(dgate, dup), (BLOCK_M, 2 * BLOCK)).to(DTYPE), both_inside
        )
    else:
        tl.store(dgates + wide, dgate.to(DTYPE), inside)
        if dups is not None:
            tl.store(dups + wide, dup.to(DTYPE), inside)
    tl.store(weight_terms + span.k_block.to(tl.int64) * rows + row, tl.sum(terms, 1)[:, None], row < rows)
    if out is not None:
        tl.store(out + narrow, values.to(DTYPE), inside)


@triton.jit(do_not_specialize=["scales", "row_weights", "weight_terms", "groups", "rows"])
def weighted_bias_backward(
    dy: tl.tensor,
    scales: tl.tensor,
    row_stride: tl.tensor,
    row_weights: tl.tensor,
    bias: tl.tensor,
    block_sums: tl.tensor,
    weight_terms: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
) -> None:
    """One row block by 128 columns. dy is blockwise if it has scales, and else bfloat16."""
    k_blocks = tl.cdiv(width, BLOCK)
    block, k_block = tl.program_id(0) // k_blocks, (tl.program_id(0) % k_blocks).to(tl.int64)
    group, first, end = group_of(table, block), start_row(table, block), start_row(table, block + 1)
    if group >= groups:
        return
    lane = tl.arange(0, BLOCK)[None, :]
    column = k_block * BLOCK + lane
    own_bias = _read(bias + group.to(tl.int64) * width + column, column < width)
    total = tl.zeros([_BIAS_BLOCK_M, BLOCK], tl.float32)
    for top in tl.static_range(0, BLOCK, _BIAS_BLOCK_M):
        row = first.to(tl.int64) + top + tl.arange(0, _BIAS_BLOCK_M)[:, None]
        if scales is None:
            values, scale = _read(dy + row * row_stride + column, (row < end) & (column < width)), 1.0
        else:
            codes = tl.load(dy + (k_block * rows + row) * BLOCK + lane, row < end)
            values = elements.decode(codes.to(tl.uint8, bitcast=True), "e4m3", codes.dtype.is_fp8())
            values, scale = tl.where(row < end, values, 0.0), _read(scales + k_block * rows + row, row < end)
        tl.store(
            weight_terms + k_block * rows + row, tl.sum(values * own_bias, 1)[:, None] * scale, row < end
        )
        total += values * (scale * _read(row_weights + row, row < end))
    tl.store(block_sums + block.to(tl.int64) * width + column, tl.sum(total, 0)[None, :], column < width)


@triton.jit(do_not_specialize=["count", "rows"])
def add_weight_terms(terms: tl.tensor, out: tl.tensor, count: tl.tensor, rows: tl.tensor) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.range(0, count, loop_unroll_factor=4):
        total += tl.load(terms + tl.cast(index, tl.int64) * rows + row, row < rows)
    tl.store(out + row, total, row < rows)


def activate(
    preact: Preact, row_weights: Tensor, activation: Activation, out: Operand, rule: str, used: Tensor | None
) -> None:
    shape, is_cast = split(activation, preact)[0].shape, out.is_blockwise
    target = elements.for_writing(out.data) if is_cast else out.data
    arguments = (
        *pointers(activation, preact),
        preact[0].shape[1],
        row_weights,
        target,
        out.scale,
        used,
        *shape,
    )
    options = (_FORWARD_BLOCK_M, rule if is_cast else None, *constants(activation, preact))
    programs = count_tiles(shape, (_FORWARD_BLOCK_M, BLOCK.value))
    launch(target.device, Launch(weighted_activation, programs, arguments, options))


def activate_backward(
    grad: Tensor,
    preact: Preact,
    row_weights: Tensor,
    activation: Activation,
    dpreact: Preact,
    act: Tensor | None,
    weight_terms: Tensor,
    used: Tensor | None,
) -> None:
    arguments = (
        *(grad, *pointers(activation, preact), preact[0].shape[1], row_weights),
        *(*pointers(activation, dpreact), weight_terms, act, used, *grad.shape),
    )
    options = (_BACKWARD_BLOCK_M, *constants(activation, preact))
    programs = count_tiles(grad.shape, (_BACKWARD_BLOCK_M, BLOCK.value))
    launch(grad.device, Launch(weighted_activation_backward, programs, arguments, options))


def bias_backward(
    dy: Operand,
    row_weights: Tensor,
    bias: Tensor,
    blocks: RowBlocks,
    block_sums: Tensor,
    weight_terms: Tensor,
) -> None:
    source = (
        (elements.for_reading(dy.data), dy.scale, 0)
        if dy.is_blockwise
        else (dy.data, None, dy.data.stride(0))
    )
    arguments = (
        *source,
        row_weights,
        bias,
        block_sums,
        weight_terms,
        blocks.table,
        blocks.groups,
        blocks.rows,
        bias.shape[1],
    )
    launch(
        bias.device,
        Launch(weighted_bias_backward, blocks.capacity * weight_terms.shape[0], arguments, warps=8),
    )


def add_terms(terms: Tensor, out: Tensor) -> None:
    programs = ceil_div(out.shape[0], BLOCK.value)
    launch(out.device, Launch(add_weight_terms, programs, (terms, out, *terms.shape), stages=1))
