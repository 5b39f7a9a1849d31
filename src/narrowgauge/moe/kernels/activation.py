"""SwiGLU times each row's routing weight.

Weighted here, before the second product, the experts' outputs need not be kept for the weights' gradient.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core import elements
from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.operand import Operand
from narrowgauge.moe.kernels import Hidden, gate_and_up
from narrowgauge.moe.kernels.gathers import count_tiles
from narrowgauge.quant.blockwise.portable import cast_rows
from narrowgauge.quant.blockwise.tiling import Span, Target
from narrowgauge.runtime.launch import Launch, launch

_FORWARD_HEIGHT, _BACKWARD_HEIGHT = 32, 16
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """`exp` and `/` would spend five more instructions on subnormals, which the sum cannot be."""
    root = tl.rsqrt(1 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def differentiate(
    grad: tl.tensor, gate: tl.tensor, up: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of gate and up, the terms of the weight's gradient, and the forward result."""
    sigmoid, weighted = _sigmoid(gate), grad * weight
    silu = gate * sigmoid
    unweighted = silu * up
    grad_gate = weighted * up * (sigmoid + silu * (1 - sigmoid))
    return grad_gate, weighted * silu, grad * unweighted, unweighted * weight


@triton.jit
def _locate(
    rows: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor, tl.tensor]:
    """This program's span, its rows and columns, and which of their elements exist."""
    panels = tl.cdiv(width, BLOCK)
    panel, first = tl.program_id(0) % panels, (tl.program_id(0) // panels).to(tl.int64) * HEIGHT
    row, column = first + tl.arange(0, HEIGHT)[:, None], panel * BLOCK + tl.arange(0, BLOCK)[None, :]
    span = Span(first * 0, first * 0 + 1, panel, panels, first, rows - first, rows)
    return span, row, column, (row < rows) & (column < width)


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_weights", "used", "rows"])
def weighted_swiglu(
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.tensor,
    row_weights: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    span, row, column, inside = _locate(rows, width, HEIGHT)
    if used is not None and span.first >= tl.load(used):
        return
    gate, up = _read(gates + row * stride + column, inside), _read(ups + row * stride + column, inside)
    values = gate * _sigmoid(gate) * up * _read(row_weights + row, row < rows)
    if out_scales is None:
        tl.store(out + row * width + column, values.to(out.dtype.element_ty), inside)
    else:
        cast_rows(values, Target(out, out_scales, 1, True), span, RULE)


@triton.jit(do_not_specialize=["row_weights", "partial_sums", "used", "rows"])
def weighted_swiglu_backward(
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    stride: tl.tensor,
    row_weights: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    partial_sums: tl.tensor,
    out: tl.tensor,
    used: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    span, row, column, inside = _locate(rows, width, HEIGHT)
    if used is not None and span.first >= tl.load(used):
        return
    narrow, wide = row * width + column, row * stride + column
    grad_gate, grad_up, terms, values = differentiate(
        _read(grads + narrow, inside),
        _read(gates + wide, inside),
        _read(ups + wide, inside),
        _read(row_weights + row, row < rows),
    )
    DTYPE: tl.constexpr = gates.dtype.element_ty
    tl.store(grad_gates + wide, grad_gate.to(DTYPE), inside)
    tl.store(grad_ups + wide, grad_up.to(DTYPE), inside)
    tl.store(partial_sums + span.panel.to(tl.int64) * rows + row, tl.sum(terms, 1)[:, None], row < rows)
    if out is not None:
        tl.store(out + narrow, values.to(DTYPE), inside)


@triton.jit(do_not_specialize=["count", "rows"])
def add_partial_sums(partial_sums: tl.tensor, out: tl.tensor, count: tl.tensor, rows: tl.tensor) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.range(0, count, loop_unroll_factor=4):
        total += tl.load(partial_sums + tl.cast(index, tl.int64) * rows + row, row < rows)
    tl.store(out + row, total, row < rows)


def swiglu(hidden: Hidden, row_weights: Tensor, out: Tensor, used: Tensor | None = None) -> None:
    _launch_forward(hidden, row_weights, out, None, None, used)


def swiglu_fp8(hidden: Hidden, row_weights: Tensor, out: Operand, rule: str, used: Tensor | None) -> None:
    _launch_forward(hidden, row_weights, elements.for_writing(out.data), out.scale, rule, used)


def swiglu_backward(
    grad: Tensor,
    hidden: Hidden,
    row_weights: Tensor,
    grad_hidden: Hidden,
    out: Tensor | None,
    used: Tensor | None = None,
) -> Tensor:
    partial_sums = empty_partial_sums(grad)
    arguments = (
        *(grad, *gate_and_up(hidden), hidden[0].shape[1], row_weights),
        *(*gate_and_up(grad_hidden), partial_sums, out, used, *grad.shape),
    )
    programs = count_tiles(grad, (_BACKWARD_HEIGHT, BLOCK.value))
    launch(grad.device, Launch(weighted_swiglu_backward, programs, arguments, (_BACKWARD_HEIGHT,)))
    return add_up(partial_sums)


def empty_partial_sums(grad: Tensor) -> Tensor:
    """Each tile's share of the weights' gradient. They are added afterwards, in a fixed order."""
    return grad.new_empty((ceil_div(grad.shape[1], BLOCK.value), grad.shape[0]), dtype=torch.float32)


def add_up(partial_sums: Tensor) -> Tensor:
    """Unlike torch's sum, this can be replayed."""
    out = partial_sums.new_empty(partial_sums.shape[1])
    programs = ceil_div(out.numel(), BLOCK.value)
    launch(out.device, Launch(add_partial_sums, programs, (partial_sums, out, *partial_sums.shape), stages=1))
    return out


def _launch_forward(
    hidden: Hidden,
    row_weights: Tensor,
    out: Tensor,
    scales: Tensor | None,
    rule: str | None,
    used: Tensor | None,
) -> None:
    gate, up = gate_and_up(hidden)
    arguments = (gate, up, hidden[0].shape[1], row_weights, out, scales, used, *gate.shape)
    programs = count_tiles(gate, (_FORWARD_HEIGHT, BLOCK.value))
    launch(gate.device, Launch(weighted_swiglu, programs, arguments, (_FORWARD_HEIGHT, rule)))
