"""The activation's backward pass and its five casts in one Gluon kernel. The rest are the portable ones.

Up to three tiles arrive in shared memory, are overwritten there with the results, and are cast from there.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from narrowgauge.core.formats import ceil_div
from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.core.groups import RowBlocks
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.kernels import BackwardOperands
from narrowgauge.moe.kernels.activation import constants, differentiate, pointers
from narrowgauge.moe.kernels.portable import *  # noqa: F403
from narrowgauge.quant import staging
from narrowgauge.quant.blockwise.hopper import cast_staged
from narrowgauge.quant.blockwise.tiling import Span, Target, locate
from narrowgauge.runtime.launch import Launch, launch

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
    first: gl.shared_memory_descriptor,
    second: gl.shared_memory_descriptor,
    row_weights: gl.tensor,
    weight_terms: gl.tensor,
    readable: gl.tensor,
    count: gl.tensor,
    INTERLEAVED: gl.constexpr,
    FUNCTION: gl.constexpr,
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
) -> None:
    """`grads` becomes the forward result, and the other two become their gradients.

    They are the gate and up, or the two halves of 256 interleaved columns. Without a gate there is no second.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    pairs: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [gl.num_warps(), 1], [1, 0])
    # A quarter at a time is what the registers hold.
    for top in gl.static_range(0, BLOCK, 64):
        row = top + gl.arange(0, 64, gl.SliceLayout(1, layout))
        weight = gl.load(row_weights + row, row < readable, other=0.0)[:, None]
        total = gl.zeros([64], gl.float32, gl.SliceLayout(1, layout))
        for left in gl.static_range(0, BLOCK, 64):
            if INTERLEAVED:
                both = (first if left == 0 else second).slice(top, 64)
                evens, odds = gl.split(both.load(pairs).to(gl.float32).reshape([64, 64, 2]))
                gate = gl.convert_layout(evens, layout, assert_trivial=True)
                up = gl.convert_layout(odds, layout, assert_trivial=True)
            else:
                gate = _quarter(first, top, left).load(layout).to(gl.float32)
                up = None if second is None else _quarter(second, top, left).load(layout).to(gl.float32)
            grad = _quarter(grads, top, left).load(layout).to(gl.float32)
            dgate, dup, terms, values = differentiate(
                grad, gate, up, weight, FUNCTION, LIMIT, ALPHA, UP_OFFSET
            )
            total += gl.sum(terms, 1)
            if INTERLEAVED:
                both.store(gl.join(dgate, dup).reshape([64, BLOCK]).to(gl.bfloat16))
            else:
                _quarter(first, top, left).store(dgate.to(gl.bfloat16))
                if second is not None:
                    _quarter(second, top, left).store(dup.to(gl.bfloat16))
            _quarter(grads, top, left).store(values.to(gl.bfloat16))
        gl.store(weight_terms + row, total, row < count)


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


@gluon.jit
def _sum_columns(tile: gl.shared_memory_descriptor, out: gl.tensor, count: gl.tensor) -> None:
    for half in gl.static_range(2):
        sums = gl.sum(staging.read_half(tile, half, True, gl.bfloat16), 1)
        column = half * 64 + gl.arange(0, 64, sums.type.layout)
        gl.store(out + column, sums, column < count)


@gluon.jit(do_not_specialize=["row_weights", "up_row_scales", "groups", "height", "row_tiles"])
def hopper_activation_backward_cast(
    grads: gl.tensor,
    gates: gl.tensor,
    ups: gl.tensor,
    stride: gl.tensor,
    row_weights: gl.tensor,
    weight_terms: gl.tensor,
    block_sums: gl.tensor,
    gate_rows: gl.tensor,
    gate_row_scales: gl.tensor,
    up_rows: gl.tensor,
    up_row_scales: gl.tensor,
    gate_columns: gl.tensor,
    gate_column_scales: gl.tensor,
    up_columns: gl.tensor,
    up_column_scales: gl.tensor,
    act_columns: gl.tensor,
    act_scales: gl.tensor,
    part_width: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    height: gl.tensor,
    width: gl.tensor,
    row_tiles: gl.tensor,
    RULE: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    FUNCTION: gl.constexpr,
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
) -> None:
    """Interleaved, the targets of gate and up are the same, and take an even and an odd tile of columns."""
    rows, columns, readable = locate(table, groups, gl.to_tensor(1), height, width, row_tiles)
    if rows.count == 0:
        return
    matrix, matrices, k_block, k_blocks, top, count, _ = rows
    _, _, row_block, row_blocks, left, gate_count, _ = columns
    if INTERLEAVED:
        gate_rows_span = Span(matrix, matrices, 2 * k_block, k_blocks, top, count, height)
        up_rows_span = Span(matrix, matrices, 2 * k_block + 1, k_blocks, top, count, height)
        gate_left, up_left, up_offset, limit = 2 * left, 2 * left + BLOCK, 0, stride
        gate_count, up_count = gl.minimum(2 * gate_count, BLOCK), 2 * gate_count - BLOCK
    else:
        gate_rows_span, up_rows_span = rows, rows
        gate_left, up_left, up_offset, limit, up_count = left, left, width, width, gate_count

    grad = staging.load_async(grads + top * width, width, readable, left, width)
    gate = staging.load_async(gates + top * stride, stride, readable, gate_left, limit)
    up = None if ups is None else staging.load_async(ups + top * stride, stride, readable, up_left, limit)
    staging.wait()
    weight_terms += k_block.to(gl.int64) * height + top
    _differentiate_in_place(
        grad,
        gate,
        up,
        row_weights + top,
        weight_terms,
        readable,
        count,
        INTERLEAVED,
        FUNCTION,
        LIMIT,
        ALPHA,
        UP_OFFSET,
    )

    _cast(gate, gate_rows, gate_row_scales, gate_rows_span, 1, False, RULE)
    colwise_span = Span(matrix, matrices, row_block, row_blocks, gate_left, gate_count, part_width)
    _cast(gate, gate_columns, gate_column_scales, colwise_span, 1, True, RULE)
    if block_sums is not None:
        block_sums += row_block.to(gl.int64) * stride
        _sum_columns(gate, block_sums + gate_left, gate_count)
    if ups is not None and (not INTERLEAVED or up_count > 0):
        _cast(up, up_rows, up_row_scales, up_rows_span, 1, False, RULE)
        up_colwise_span = Span(matrix, matrices, row_block, row_blocks, up_left, up_count, part_width)
        _cast(up, up_columns, up_column_scales, up_colwise_span, 1, True, RULE)
        if block_sums is not None:
            _sum_columns(up, block_sums + up_offset + up_left, up_count)
    _cast(grad, act_columns, act_scales, columns, BLOCK, True, RULE)


def activate_backward_fp8(
    grad: Tensor,
    preact: Tensor,
    row_weights: Tensor,
    activation: Activation,
    blocks: RowBlocks,
    out: BackwardOperands,
    block_sums: Tensor | None,
    weight_terms: Tensor,
    rule: str,
) -> None:
    height, width = grad.shape
    rowwise, colwise = [*out.rowwise], [*out.colwise]
    gate, up = (preact, preact) if activation.interleaved else pointers(activation, [preact])
    if activation.interleaved:
        rowwise, colwise = 2 * rowwise, 2 * colwise
    elif activation.gated:
        rowwise = rowwise[0].split(2) if rowwise else []
        if len(colwise) == 1:
            joined = colwise[0]
            colwise.append(joined._replace(data=joined.data[:, :, width:], scale=joined.scale[:, :, width:]))
    targets = [*[*rowwise, None, None][:2], *[*colwise, None, None][:2], out.act_colwise]
    arguments = (
        *(grad, gate, up, preact.shape[1], row_weights, weight_terms, block_sums),
        *(tensor for target in targets for tensor in (target or (None, None))[:2]),
        *(
            colwise[0].data.shape[2] if colwise else 0,
            blocks.table,
            blocks.groups,
            height,
            width,
            blocks.capacity,
        ),
    )
    programs, options = (
        blocks.capacity * ceil_div(width, BLOCK.value),
        (rule, *constants(activation, [preact])),
    )
    launch(
        grad.device,
        Launch(hopper_activation_backward_cast, programs, arguments, options, _WARPS, registers=_REGISTERS),
    )
