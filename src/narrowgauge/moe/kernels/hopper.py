"""SwiGLU's backward pass and its five casts in one Gluon kernel. The other passes are the portable ones.

Three tiles arrive in shared memory, are overwritten there with the three results, and are cast from there.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.moe.kernels import BackwardCasts, Hidden, gate_and_up, two_passes
from narrowgauge.moe.kernels.activation import (
    add_up,
    differentiate,
    empty_partial_sums,
    swiglu,
    swiglu_backward,
    swiglu_fp8,
)
from narrowgauge.moe.kernels.gathers import clear_rows, gather_panels, gather_rows, sum_rows
from narrowgauge.moe.kernels.sorting import sort_slots, sort_weights, unsort_weights
from narrowgauge.quant import staging
from narrowgauge.quant.blockwise.hopper import cast_staged
from narrowgauge.quant.blockwise.tiling import Span, Target, locate
from narrowgauge.runtime.launch import Launch, launch

__all__ = [
    "clear_rows",
    "gather_panels",
    "gather_rows",
    "sort_slots",
    "sort_weights",
    "sum_rows",
    "swiglu",
    "swiglu_backward",
    "swiglu_fp8",
    "unsort_weights",
]

# Shared memory holds two programs' tiles.
_WARPS, _REGISTERS = 8, 128


@gluon.jit
def _quarter(
    tile: gl.shared_memory_descriptor, TOP: gl.constexpr, LEFT: gl.constexpr
) -> gl.shared_memory_descriptor:
    return tile.slice(TOP, 64).slice(LEFT, 64, dim=1)


@gluon.jit
def _differentiate_in_place(
    grads: gl.shared_memory_descriptor,
    gates: gl.shared_memory_descriptor,
    ups: gl.shared_memory_descriptor,
    row_weights: gl.tensor,
    partial_sums: gl.tensor,
    readable: gl.tensor,
    count: gl.tensor,
) -> None:
    """`grads` becomes the forward result, and the other two become their gradients."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    # A quarter at a time is what the registers hold.
    for top in gl.static_range(0, BLOCK, 64):
        row = top + gl.arange(0, 64, gl.SliceLayout(1, layout))
        weight = gl.load(row_weights + row, row < readable, other=0.0)[:, None]
        total = gl.zeros([64], gl.float32, gl.SliceLayout(1, layout))
        for left in gl.static_range(0, BLOCK, 64):
            grad, gate, up = _quarter(grads, top, left), _quarter(gates, top, left), _quarter(ups, top, left)
            grad_gate, grad_up, terms, values = differentiate(
                grad.load(layout).to(gl.float32),
                gate.load(layout).to(gl.float32),
                up.load(layout).to(gl.float32),
                weight,
            )
            total += gl.sum(terms, 1)
            gate.store(grad_gate.to(gl.bfloat16))
            up.store(grad_up.to(gl.bfloat16))
            grad.store(values.to(gl.bfloat16))
        gl.store(partial_sums + row, total, row < count)


@gluon.jit
def _cast(
    tile: gl.shared_memory_descriptor,
    data: gl.tensor,
    scales: gl.tensor,
    span: Span,
    HEIGHT: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    RULE: gl.constexpr,
) -> None:
    if data is not None:
        cast_staged(tile, None, Target(data, scales, HEIGHT, True), span, TRANSPOSED, RULE, gl.bfloat16)


@gluon.jit(do_not_specialize=["row_weights", "up_row_scales", "groups", "height", "row_tiles"])
def hopper_swiglu_backward_cast(
    grads: gl.tensor,
    gates: gl.tensor,
    ups: gl.tensor,
    stride: gl.tensor,
    row_weights: gl.tensor,
    partial_sums: gl.tensor,
    gate_rows: gl.tensor,
    gate_row_scales: gl.tensor,
    up_rows: gl.tensor,
    up_row_scales: gl.tensor,
    gate_columns: gl.tensor,
    gate_column_scales: gl.tensor,
    up_columns: gl.tensor,
    up_column_scales: gl.tensor,
    activations: gl.tensor,
    activation_scales: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    RULE: gl.constexpr,
) -> None:
    rows, columns, readable = locate(table, groups, gl.to_tensor(1), height, width, row_tiles)
    if rows.count == 0:
        return
    grad = staging.request(grads + rows.first * width, width, readable, columns.first, width)
    gate = staging.request(gates + rows.first * stride, stride, readable, columns.first, width)
    up = staging.request(ups + rows.first * stride, stride, readable, columns.first, width)
    staging.wait()
    partial_sums += rows.panel.to(gl.int64) * height + rows.first
    _differentiate_in_place(grad, gate, up, row_weights + rows.first, partial_sums, readable, rows.count)

    # When gate and up are one matrix, so are their transposes.
    matrix, matrices, panel, panels, first, count, _ = columns
    channels = Span(matrix, matrices, panel, panels, first, count, stride)
    _cast(gate, gate_rows, gate_row_scales, rows, 1, False, RULE)
    _cast(gate, gate_columns, gate_column_scales, channels, 1, True, RULE)
    _cast(up, up_rows, up_row_scales, rows, 1, False, RULE)
    _cast(up, up_columns, up_column_scales, channels, 1, True, RULE)
    _cast(grad, activations, activation_scales, columns, BLOCK, True, RULE)


def swiglu_backward_fp8(
    grad: Tensor, hidden: Hidden, row_weights: Tensor, blocks: RowBlocks, out: BackwardCasts, rule: str
) -> Tensor:
    height, width = grad.shape
    if width % 16 or width >= 2**23:
        return two_passes.swiglu_backward_fp8("hopper", grad, hidden, row_weights, blocks, out, rule)
    by_channel = list(out.by_channel)
    if len(by_channel) == 1:
        data, scale, *_ = by_channel[0]
        by_channel.append(by_channel[0]._replace(data=data[:, :, width:], scale=scale[:, :, width:]))
    absent = [None, None]
    targets = [*(out.by_token.split(2) if out.by_token else absent), *(by_channel or absent), out.activations]
    partial_sums = empty_partial_sums(grad)
    arguments = (
        *(grad, *gate_and_up(hidden), hidden[0].shape[1], row_weights, partial_sums),
        *(part for target in targets for part in (target or absent)[:2]),
        *(blocks.table, blocks.groups, height, width, blocks.capacity),
    )
    programs = blocks.capacity * len(partial_sums)
    launch(
        grad.device,
        Launch(hopper_swiglu_backward_cast, programs, arguments, (rule,), _WARPS, registers=_REGISTERS),
    )
    return add_up(partial_sums)
