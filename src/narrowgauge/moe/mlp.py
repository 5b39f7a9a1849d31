"""The expert MLP, forward and backward, for every recipe, activation and dispatcher.

    x --dispatch--> rows --fprop--> preact --activation * routing weight--> act --fprop--> y --combine--> out

The routing weight comes before `down`, so y is never saved. Neither is act, which backward computes again,
unless an adapter needs it. Adapters (`gemm/lora`) add their terms in the epilogues of fprop and dgrad.

Rows that arrive sorted are tokens of one slot each, already in their rows. Their dispatch is only the cast,
and their combine only clears the tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.comm import ordering
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import lora, weights
from narrowgauge.gemm.grouped_linear import dgrad, fprop, wgrad
from narrowgauge.gemm.problem import Epilogue
from narrowgauge.gemm.weights import Weight, WeightCasts, cast_weight, from_tensors
from narrowgauge.moe import passes
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.dispatcher import TokenDispatcher, open_dispatcher, used_rows
from narrowgauge.quant.blockwise.cast import recast_fp8
from narrowgauge.quant.frozen import Frozen, Storage
from narrowgauge.quant.operands import Buffers, Operands, as_bf16, cast, empty_operand, restore, save
from narrowgauge.quant.recipe import RECIPES, Formats
from narrowgauge.runtime.op import Gradients, operation


class Inputs(NamedTuple):
    x: Tensor
    routing_weights: Tensor
    gate_up: Tensor  # or only the gate, if `up` is given
    up: Tensor | None
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    # Adapters
    gate_up_a: Tensor | None
    gate_up_b: Tensor | None
    down_a: Tensor | None
    down_b: Tensor | None
    # Of narrow weights, as `to_tensors` gives them
    gate_up_scale: Tensor | None
    gate_up_decode_scale: Tensor | None
    gate_up_codes: Tensor | None
    up_scale: Tensor | None
    up_decode_scale: Tensor | None
    up_codes: Tensor | None
    down_scale: Tensor | None
    down_decode_scale: Tensor | None
    down_codes: Tensor | None
    routing: list[Tensor]  # `open_dispatcher`'s


class Options(NamedTuple):
    recipe: str
    via: torch.dtype  # x's. The weights count as rounded to it
    activation: Activation
    is_pair: bool
    gate_up_storage: Storage
    down_storage: Storage
    lora_scale: float
    # 2 if gate and up are a pair, or are cast apart because a block of scales would span both.
    parts: int
    keeps_gate_up_cast: bool
    keeps_down_cast: bool
    is_recomputed: bool  # what forward saves will be dropped
    keeps_rows: bool  # for wgrad. Otherwise they are gathered from x again
    is_sorted: bool  # x is the rows
    trains_gate_up_a: bool
    trains_down_a: bool
    group: str | None
    capacity: int  # the rows, if there is a group
    backend: str


@dataclass
class Saved:
    table: Tensor  # of row blocks
    preact: Tensor  # (rows, 2I) bfloat16, laid out like gate_up's outputs
    row_weights: Tensor
    rows: Buffers
    # dgrad's operands
    gate_up: Buffers
    up: Buffers
    down: Buffers
    gate_up_adapter: lora.Adapter
    down_adapter: lora.Adapter
    # What their A's gradients read
    adapter_rows: Buffers  # across ranks, unless `rows` serves
    act: Buffers


class _Reused(NamedTuple):
    gate_up: WeightCasts | None = None
    down: WeightCasts | None = None


class _Layer(NamedTuple):
    """What forward and backward both need to move rows."""

    dispatcher: TokenDispatcher
    blocks: RowBlocks
    token_of_row: Tensor | None  # on one rank
    used: Tensor | None
    options: Options


def _read_in_backward(inputs: Inputs, options: Options) -> Inputs:
    needs_gate_up = inputs.x.requires_grad and not options.keeps_gate_up_cast
    needs_x = options.group is None and (not options.keeps_rows or options.trains_gate_up_a)
    unread = [
        *("routing_weights", "gate_up_bias", "gate_up_a", "gate_up_b", "down_a", "down_b"),
        *(() if needs_x else ("x",)),
        *(() if needs_gate_up else ("gate_up", "up")),
        *(("down",) if options.keeps_down_cast else ()),
    ]
    return inputs._replace(**dict.fromkeys(unread))  # type: ignore[arg-type]


def _look_up_casts(inputs: Inputs, options: Options) -> _Reused | None:
    if not weights.is_reusing():
        return None
    how = (RECIPES[options.recipe], options.via, options.backend)
    return _Reused(
        None if inputs.gate_up is None else weights.reused(_gate_up_parts(inputs, options), *how),
        None if inputs.down is None else weights.reused(_down_parts(inputs, options), *how),
    )


@operation("moe.experts", keeps=_read_in_backward, cached=_look_up_casts)
def expert_mlp(inputs: Inputs, options: Options, reused: _Reused | None) -> tuple[Tensor, Saved]:
    x, offs, recipe, backend = inputs.x, inputs.routing[0], RECIPES[options.recipe], options.backend
    rows = inputs.routing_weights.numel() if options.group is None else options.capacity
    layer = _open(inputs.routing, plan_blocks(offs, rows, backend, used_rows(offs)), options)
    blocks, scale, down_parts = layer.blocks, options.lora_scale, _down_parts(inputs, options)
    row_weights = x.new_empty(rows, dtype=torch.float32)
    layer.dispatcher.dispatch_weights(inputs.routing_weights, row_weights)
    gate_up, down = reused or _Reused()

    # Up to the activation.
    gate_up = gate_up or _cast(_gate_up_parts(inputs, options), layer, True, options.keeps_gate_up_cast)
    tokens = _dispatch(layer, x, recipe.x, rowwise=True, colwise=_keeps_colwise(options))
    width = down_parts[0].shape[2]
    preact = _empty_rows(x, rows, 2 * width if options.activation.gated else width)
    first = lora.forward(tokens.for_adapters, inputs.gate_up_a, inputs.gate_up_b, scale, blocks, backend)
    own = passes.Rows(row_weights, blocks, layer.used, options.activation, recipe, backend)
    epilogue = Epilogue(inputs.gate_up_bias, low_rank=first.term)
    act = passes.project_and_activate(tokens.rowwise, gate_up.fprop, epilogue, preact, own)
    kept_gate, kept_up, *_ = (*gate_up.dgrad, None) if options.keeps_gate_up_cast else (None, None)
    kept_rows = save((tokens.colwise or tokens.rowwise) if options.keeps_rows else None)
    is_kept = options.group is None or (options.keeps_rows and tokens.uncast is None)
    adapter_rows = save(tokens.for_adapters if options.trains_gate_up_a and not is_kept else None)
    del tokens, gate_up

    # Through down.
    down = down or _cast(down_parts, layer, True, options.keeps_down_cast)
    y = _empty_rows(x, rows, x.shape[1])
    second = lora.forward(act.for_adapters, inputs.down_a, inputs.down_b, scale, blocks, backend)
    fprop(act.rowwise, down.fprop, blocks, y, backend, inputs.down_bias, row_weights, second.term)
    kept_down = down.dgrad[0] if options.keeps_down_cast else None
    kept_act = save(act.for_adapters if options.trains_down_a else None)
    del act, down
    out = _combine(layer, [y], x.shape, x.dtype)

    casts = save(kept_gate), save(kept_up), save(kept_down)
    return out, Saved(
        blocks.table, preact, row_weights, kept_rows, *casts, first, second, adapter_rows, kept_act
    )


@expert_mlp.derivative
def _backward(
    grad: Tensor, inputs: Inputs, saved: Saved, grads: Gradients, options: Options, reused: _Reused | None
) -> None:
    offs, recipe, backend = inputs.routing[0], RECIPES[options.recipe], options.backend
    (rows, preact_width), hidden = saved.preact.shape, grad.shape[1]
    layer = _open(inputs.routing, RowBlocks(saved.table, rows, offs.shape[0]), options)
    blocks, width = layer.blocks, preact_width // 2 if options.activation.gated else preact_width
    (gate_up, down), scale = reused or _Reused(), options.lora_scale

    # Through down. Each pass that meets a row's routing weight adds its terms to that weight's gradient.
    dy = _dispatch(layer, grad, recipe.dy, rowwise=True, colwise=grads.wanted.down is not None)
    dact = _empty_rows(grad, rows, width)
    if options.keeps_down_cast:
        down = WeightCasts([], [restore(saved.down, recipe.w, colwise=True)])
    down = down or _cast(_down_parts(inputs, options), layer, False, True)
    term = lora.backward([dy.for_adapters], saved.down_adapter, scale, grads.down_b, blocks, backend)
    dgrad([dy.rowwise], down.dgrad, blocks, [dact], backend, term)
    if term is not None and grads.down_a is not None:
        lora.factor_gradient(
            _restore_rowwise(saved.act, options), term.left, grads.down_a.mT, blocks, backend
        )
    terms = passes.empty_weight_terms(dact, 0 if inputs.down_bias is None else hidden)
    if inputs.down_bias is not None:
        passes.bias_backward(
            dy.rowwise, saved.row_weights, inputs.down_bias, blocks, grads.down_bias, terms, backend
        )
    dy_colwise = dy.colwise
    del dy, down, saved.down, saved.act

    # Through the activation.
    asked = grads.wanted
    wanted = passes.Wanted(
        x=any((asked.x, asked.gate_up_a, asked.gate_up_b)),
        gate_up=any((asked.gate_up, asked.up)),
        down=asked.down is not None,
    )
    own = passes.Rows(saved.row_weights, blocks, layer.used, options.activation, recipe, backend)
    dpreact = passes.activate_backward(
        dact, saved.preact, own, options.parts, wanted, grads.gate_up_bias, terms
    )
    del dact, saved.preact
    if dpreact.act_colwise is not None:
        wgrad([dy_colwise], dpreact.act_colwise, blocks, [grads.down], backend)
    dpreact_rowwise, dpreact_colwise, term = dpreact.rowwise, dpreact.colwise, None
    if wanted.x and saved.gate_up_adapter.u is not None:
        wide = (
            dpreact_rowwise[0].split(options.parts) if dpreact.uncast is None else [as_bf16(dpreact.uncast)]
        )
        term = lora.backward(wide, saved.gate_up_adapter, scale, grads.gate_up_b, blocks, backend)
        del wide
    del dy_colwise, dpreact

    # Through gate and up. Their own gradient is the largest, so it comes when all else is freed.
    if term is not None and grads.gate_up_a is not None:
        source = _rows_for_adapter(inputs.x, saved, options)
        lora.factor_gradient(source, term.left, grads.gate_up_a.mT, blocks, backend, layer.token_of_row)
    if asked.x is not None:
        if options.keeps_gate_up_cast:
            kept = [
                restore(w, recipe.w, colwise=True) for w in (saved.gate_up, saved.up) if w.data is not None
            ]
            gate_up = WeightCasts([], kept)
            del kept, saved.gate_up, saved.up
        gate_up = gate_up or _cast(_gate_up_parts(inputs, options), layer, False, True)
        dx_terms = [_empty_rows(grad, rows, hidden) for _ in gate_up.dgrad]
        dgrad(dpreact_rowwise, gate_up.dgrad, blocks, dx_terms, backend, term)
        del gate_up, dpreact_rowwise
        grads.x = _combine(layer, dx_terms, grad.shape, options.via)
        del dx_terms
    if wanted.gate_up:
        tokens = _rows_for_wgrad(layer, inputs.x, saved.rows, hidden)
        outs = (
            [grads.gate_up, grads.up] if options.is_pair else grads.gate_up.tensor_split(options.parts, dim=1)
        )
        for part, out in zip(dpreact_colwise, outs, strict=True):
            if out is not None:
                wgrad([part], tokens, blocks, [out], backend)
    if grads.routing_weights is not None:
        layer.dispatcher.combine_weights(passes.add_weight_terms(terms, backend), grads.routing_weights)


for _overload in expert_mlp.overloads:
    ordering.protect(_overload)


def _open(routing: Sequence[Tensor], blocks: RowBlocks, options: Options) -> _Layer:
    dispatcher = open_dispatcher(routing, blocks.rows, options.group, options.backend)
    token_of_row = routing[2] if options.group is None else None
    return _Layer(dispatcher, blocks, token_of_row, used_rows(routing[0]), options)


def _gate_up_parts(inputs: Inputs, options: Options) -> Sequence[Weight]:
    storage = options.gate_up_storage
    first = from_tensors(
        inputs.gate_up, inputs.gate_up_scale, inputs.gate_up_decode_scale, inputs.gate_up_codes, storage
    )
    if inputs.up is not None:
        second = from_tensors(inputs.up, inputs.up_scale, inputs.up_decode_scale, inputs.up_codes, storage)
        return [first, second]
    if options.parts == 1:
        return [first]
    return first.halves() if isinstance(first, Frozen) else first.tensor_split(2, dim=1)


def _down_parts(inputs: Inputs, options: Options) -> Sequence[Weight]:
    stored = inputs.down_scale, inputs.down_decode_scale, inputs.down_codes
    return [from_tensors(inputs.down, *stored, options.down_storage)]


def _cast(parts: Sequence[Weight], layer: _Layer, fprop: bool, dgrad: bool) -> WeightCasts:
    recipe, via, backend = RECIPES[layer.options.recipe], layer.options.via, layer.options.backend
    fills = not (fprop and layer.options.is_recomputed)
    return cast_weight(
        parts, recipe, via, backend, fprop=fprop, dgrad=dgrad, blocks=layer.blocks, fills_dgrad=fills
    )


def _empty_rows(like: Tensor, rows: int, width: int) -> Tensor:
    """Values between GEMMs are bfloat16 whatever x is: float16 would lose small gradients."""
    return like.new_empty((rows, width), dtype=torch.bfloat16)


def _dispatch(layer: _Layer, tokens: Tensor, formats: Formats, *, rowwise: bool, colwise: bool) -> Operands:
    """Tokens to their experts' rows. Colwise blocks span one expert's tokens, so they are cast last."""
    dispatcher, blocks, token_of_row, _, options = layer
    recipe, backend = RECIPES[options.recipe], options.backend
    to_operands = partial(cast, rowwise=rowwise, colwise=colwise, blocks=blocks)
    if options.is_sorted and (formats.is_blockwise or _is_dense_bf16(tokens)):
        return to_operands(tokens, formats, recipe.rule, backend)
    if not formats.is_blockwise:
        rows = _empty_rows(tokens, blocks.rows, tokens.shape[1])
        dispatcher.dispatch(tokens, rows, recipe.wire)
        return to_operands(rows, formats, recipe.rule, backend)
    if colwise and token_of_row is not None:
        return to_operands(tokens, formats, recipe.rule, backend, gather=token_of_row)
    arrived = empty_operand(tokens, tokens.shape, formats, blocks)
    dispatcher.dispatch_fp8(tokens, arrived, recipe.rule)
    return Operands(arrived, _transpose(layer, arrived, formats, tokens.shape[1]) if colwise else None)


def _is_dense_bf16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_contiguous()


def _combine(layer: _Layer, terms: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if layer.options.is_sorted and len(terms) == 1 and terms[0].dtype == dtype:
        kernels(layer.options.backend).clear_tail(terms[0], layer.used)
        return terms[0]
    out = terms[0].new_empty(shape, dtype=dtype)
    layer.dispatcher.combine(terms, None, out)
    return out


def _keeps_colwise(options: Options) -> bool:
    """Blockwise rows from other ranks are transposed in backward, which needs no padding until then."""
    return options.keeps_rows and (options.is_sorted or not RECIPES[options.recipe].x.is_blockwise)


def _rows_for_wgrad(layer: _Layer, x: Tensor, kept: Buffers, hidden: int) -> Operand:
    formats, is_colwise = RECIPES[layer.options.recipe].x, _keeps_colwise(layer.options)
    if not layer.options.keeps_rows:
        return _dispatch(layer, x, formats, rowwise=False, colwise=True).colwise
    rows = restore(kept, formats, colwise=is_colwise)
    return rows if is_colwise else _transpose(layer, rows, formats, hidden)


def _rows_for_adapter(x: Tensor, saved: Saved, options: Options) -> Operand:
    """On one rank, the tokens that they are gathered from."""
    if options.group is None:
        return as_bf16(x)
    return _restore_rowwise(saved.rows if saved.adapter_rows.data is None else saved.adapter_rows, options)


def _restore_rowwise(kept: Buffers, options: Options) -> Operand:
    """What `Operands.for_adapters` was."""
    formats = RECIPES[options.recipe].x
    return restore(kept, formats if formats.is_blockwise else RECIPES["bf16"].x, colwise=False)


def _transpose(layer: _Layer, rowwise: Operand, formats: Formats, width: int) -> Operand:
    """Only narrow rows arrive from other ranks, so the colwise operand is cast from those."""
    colwise = empty_operand(rowwise.scale, (layer.blocks.rows, width), formats, layer.blocks, colwise=True)
    recast_fp8(rowwise, colwise, layer.blocks, RECIPES[layer.options.recipe].rule, layer.options.backend)
    return colwise
