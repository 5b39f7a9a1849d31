"""The expert MLP, forward and backward, for every recipe, activation and dispatcher.

    x --dispatch--> rows --fprop--> preact --activation * routing weight--> act --fprop--> y --combine--> out

The routing weight comes before `down`, so y is never saved. Neither is act, which backward computes again,
unless an adapter needs it. Adapters (`gemm/lora`) add their terms in the epilogues of fprop and dgrad.

Rows that arrive sorted are tokens of one slot each, already in their rows. Their dispatch is only the cast,
and their combine only clears the tail.

Across ranks, the tokens may come in chunks. Each then takes this path in turn, while the others' exchanges
run on a second stream (`parallel/pipeline.py`). wgrad runs once, on the rows of all (`parallel/joining.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.comm import ordering
from narrowgauge.core.formats import BLOCK, round_up
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, as_bf16, empty_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import lora, weights
from narrowgauge.gemm.grouped_linear import dgrad, fprop, wgrad
from narrowgauge.gemm.problem import Epilogue, LowRank, Streamed
from narrowgauge.gemm.weights import Weight, WeightCasts, cast_weight, from_tensors
from narrowgauge.moe import passes
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.choice import open_dispatcher
from narrowgauge.moe.parallel.chunks import concatenate, own_rows, own_run
from narrowgauge.moe.parallel.dispatcher import TokenDispatcher, used_rows
from narrowgauge.moe.parallel.joining import Share, plan_shares
from narrowgauge.moe.parallel.pipeline import Pipeline, open_pipeline
from narrowgauge.quant.blockwise.cast import recast_fp8
from narrowgauge.quant.frozen import Frozen, Storage
from narrowgauge.quant.operands import Buffers, Operands, cast, empty_operand, restore, save
from narrowgauge.quant.recipe import RECIPES, Formats
from narrowgauge.runtime.op import Gradients, Postponed, operation

_SMALL_INPUTS = ("gate_up_bias", "down_bias", "gate_up_a", "gate_up_b", "down_a", "down_b")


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
    routing: list[Tensor]  # a `DispatchPlan`'s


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
    adapts_gate_up: bool
    trains_gate_up_a: bool
    trains_down_a: bool
    group: str | None
    capacity: int  # the rows, if there is a group
    chunks: int
    backend: str


@dataclass
class Saved:
    """What has a row for each row holds each chunk's in turn."""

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


class _LastGemm(NamedTuple):
    """down's fprop. Backward reads nothing that it or the combine writes."""

    act: Operand
    down: Sequence[Operand | Streamed]
    bias: Tensor | None
    row_weights: Tensor
    term: LowRank | None

    def run(self, blocks: RowBlocks, hidden: int, backend: str) -> Tensor:
        y = _empty_rows(self.row_weights, blocks.rows, hidden)
        fprop(self.act, self.down, blocks, y, backend, self.bias, self.row_weights, self.term)
        return y


class _Layer(NamedTuple):
    """What forward and backward both need to move rows: all of them, or one chunk's."""

    dispatcher: TokenDispatcher
    blocks: RowBlocks
    token_of_row: Tensor | None  # on one rank
    used: Tensor | None
    options: Options
    pipeline: Pipeline | None  # if there are several chunks
    number: int = 0
    share: Share | None = None  # of wgrad's operands

    @property
    def is_last(self) -> bool:
        return self.number == self.options.chunks - 1

    def of(self, whole: Tensor) -> Tensor:
        return own_run(whole, self.number, self.options.chunks)

    def adapter_of(self, whole: lora.Adapter) -> lora.Adapter:
        return whole if whole.u is None else whole._replace(u=self.of(whole.u))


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
def expert_mlp(
    inputs: Inputs, options: Options, reused: _Reused | None, may_postpone: bool = False
) -> tuple[Tensor | Postponed, Saved]:
    x, offs, recipe, backend = inputs.x, inputs.routing[0], RECIPES[options.recipe], options.backend
    rows = inputs.routing_weights.numel() if options.group is None else options.capacity
    layer = _open(inputs.routing, plan_blocks(offs, rows, backend, used_rows(offs)), options)
    pipeline, scale, down_parts = layer.pipeline, options.lora_scale, _down_parts(inputs, options)
    width = down_parts[0].shape[2] * (2 if options.activation.gated else 1)
    row_weights = x.new_empty(rows, dtype=torch.float32)
    (pipeline or layer.dispatcher).dispatch_weights(inputs.routing_weights, row_weights)

    # The casts serve every chunk, and run while the first one travels.
    arriving = _send_ahead(layer, x, recipe.x)
    gate_up, down = reused or _Reused()
    gate_up = gate_up or _cast(_gate_up_parts(inputs, options), layer, True, options.keeps_gate_up_cast)
    kept_gate, kept_up, *_ = (*gate_up.dgrad, None) if options.keeps_gate_up_cast else (None, None)
    if pipeline is not None:
        down = down or _cast(down_parts, layer, True, options.keeps_down_cast)

    out, postponed, firsts, seconds, acts = None, None, [], [], []
    for chunk in _split(layer, inputs.routing):
        # Up to the activation.
        blocks = chunk.blocks
        tokens = _receive(chunk, arriving) or _dispatch(layer, x, recipe.x, colwise=_keeps_colwise(options))
        if chunk.number == 0:
            preact = _empty_rows(x, rows, width)
        first = lora.forward(tokens.for_adapters, inputs.gate_up_a, inputs.gate_up_b, scale, blocks, backend)
        own = passes.Rows(chunk.of(row_weights), blocks, chunk.used, options.activation, recipe, backend)
        epilogue = Epilogue(inputs.gate_up_bias, low_rank=first.term)
        act = passes.project_and_activate(tokens.rowwise, gate_up.fprop, epilogue, chunk.of(preact), own)
        if chunk.is_last:
            kept_rows, adapter_rows = _keep_rows(Operands(arriving, None) if arriving else tokens, options)
            del tokens, arriving, gate_up

        # Through down.
        down = down or _cast(down_parts, layer, True, options.keeps_down_cast)
        second = lora.forward(act.for_adapters, inputs.down_a, inputs.down_b, scale, blocks, backend)
        last = _LastGemm(act.rowwise, down.fprop, inputs.down_bias, own.weights, second.term)
        firsts.append(first)
        seconds.append(second)
        acts.append(save(act.for_adapters if options.trains_down_a else None))
        if chunk.is_last:
            kept_down = down.dgrad[0] if options.keeps_down_cast else None
            del down
        del act
        if may_postpone and options.group is None and not options.is_sorted:
            postponed = Postponed(x.new_empty(x.shape), (last, inputs.routing, blocks.table, options))
        else:
            y = last.run(blocks, x.shape[1], backend)
            del last
            out = _combine(chunk, [y], x.shape, x.dtype, out)
            del y
    if pipeline is not None:
        pipeline.finish()

    casts = save(kept_gate), save(kept_up), save(kept_down)
    adapters = _join_adapters(firsts), _join_adapters(seconds)
    kept_act = Buffers(*map(_concatenate, zip(*acts, strict=True)))
    result = postponed or out
    assert result is not None
    return result, Saved(
        layer.blocks.table, preact, row_weights, kept_rows, *casts, *adapters, adapter_rows, kept_act
    )


@expert_mlp.ending
def _fill_output(
    out: Tensor, last: _LastGemm, routing: list[Tensor], table: Tensor, options: Options
) -> None:
    layer = _open(routing, RowBlocks(table, last.row_weights.shape[0], routing[0].shape[0]), options)
    _combine(layer, [last.run(layer.blocks, out.shape[1], options.backend)], out.shape, out.dtype, out)


@expert_mlp.derivative
def _backward(
    grad: Tensor, inputs: Inputs, saved: Saved, grads: Gradients, options: Options, reused: _Reused | None
) -> None:
    offs, recipe, backend = inputs.routing[0], RECIPES[options.recipe], options.backend
    (rows, preact_width), hidden = saved.preact.shape, grad.shape[1]
    layer = _open(inputs.routing, RowBlocks(saved.table, rows, offs.shape[0]), options)
    pipeline, width = layer.pipeline, preact_width // 2 if options.activation.gated else preact_width
    (gate_up, down), scale, asked = reused or _Reused(), options.lora_scale, grads.wanted
    wanted = passes.Wanted(
        x=any((asked.x, asked.gate_up_a, asked.gate_up_b)),
        gate_up=any((asked.gate_up, asked.up)),
        down=asked.down is not None,
    )
    arriving = _send_ahead(layer, grad, recipe.dy)
    chunks = _split(layer, inputs.routing, for_wgrad=wanted.gate_up or wanted.down)
    wgrad_blocks = layer.blocks if chunks[0].share is None else chunks[0].share.joined
    joined = _empty_joined(chunks[0], wanted, hidden, width, preact_width)
    own_grads, dx, all_terms = _own_gradients(grad, grads, options.chunks), None, []

    for chunk, small in zip(chunks, own_grads, strict=True):
        # Through down. Each pass that meets a row's routing weight adds its terms to that weight's gradient.
        blocks, row_weights = chunk.blocks, chunk.of(saved.row_weights)
        if joined is not None and chunk.share is not None:
            joined = joined._replace(share=chunk.share)
        dy = _receive(chunk, arriving, joined) or _dispatch(layer, grad, recipe.dy, colwise=wanted.down)
        dact = _empty_rows(grad, blocks.rows, width)
        if options.keeps_down_cast:
            down = WeightCasts([], [restore(saved.down, recipe.w, colwise=True)])
        down = down or _cast(_down_parts(inputs, options), layer, False, True)
        adapter = chunk.adapter_of(saved.down_adapter)
        term = lora.backward([dy.for_adapters], adapter, scale, small.down_b, blocks, backend)
        dgrad([dy.rowwise], down.dgrad, blocks, [dact], backend, term)
        if term is not None and small.down_a is not None:
            act = _restore_rowwise(chunk, saved.act)
            lora.factor_gradient(act, term.left, small.down_a.mT, blocks, backend)
            del act
        all_terms.append(terms := passes.empty_weight_terms(dact, 0 if inputs.down_bias is None else hidden))
        if inputs.down_bias is not None:
            passes.bias_backward(
                dy.rowwise, row_weights, inputs.down_bias, blocks, small.down_bias, terms, backend
            )
        dy_colwise = dy.colwise
        if chunk.is_last:
            del dy, arriving, down, saved.down, saved.act

        # Through the activation.
        own = passes.Rows(row_weights, blocks, chunk.used, options.activation, recipe, backend)
        dpreact = passes.activate_backward(
            dact, chunk.of(saved.preact), own, options.parts, wanted, small.gate_up_bias, terms, joined
        )
        del dact
        if chunk.is_last:
            del saved.preact, joined
            if dpreact.act_colwise is not None:
                wgrad([dy_colwise], dpreact.act_colwise, wgrad_blocks, [grads.down], backend)
        dpreact_rowwise, dpreact_colwise, term = dpreact.rowwise, dpreact.colwise, None
        if wanted.x and saved.gate_up_adapter.u is not None:
            adapter, uncast = chunk.adapter_of(saved.gate_up_adapter), dpreact.uncast
            wide = dpreact_rowwise[0].split(options.parts) if uncast is None else [as_bf16(uncast)]
            term = lora.backward(wide, adapter, scale, small.gate_up_b, blocks, backend)
            del wide, uncast
        del dy_colwise, dpreact

        # Through gate and up.
        if term is not None and small.gate_up_a is not None:
            source = _rows_for_adapter(chunk, inputs.x, saved)
            lora.factor_gradient(source, term.left, small.gate_up_a.mT, blocks, backend, layer.token_of_row)
        if asked.x is not None:
            gate_up = _kept_gate_up(saved, recipe.w) if options.keeps_gate_up_cast else gate_up
            gate_up = gate_up or _cast(_gate_up_parts(inputs, options), layer, False, True)
            dx_terms = [_empty_rows(grad, blocks.rows, hidden) for _ in gate_up.dgrad]
            dgrad(dpreact_rowwise, gate_up.dgrad, blocks, dx_terms, backend, term)
            if chunk.is_last:
                del gate_up, saved.gate_up, saved.up
            del dpreact_rowwise
            grads.x = dx = _combine(chunk, dx_terms, grad.shape, options.via, dx)
            del dx_terms

    # Their own gradient is the largest, so it comes when all else is freed. The last combine runs beside it.
    if wanted.gate_up:
        if pipeline is not None:
            pipeline.advance()
        tokens = _rows_for_wgrad(chunks, inputs.x, saved.rows, hidden)
        outs = (
            [grads.gate_up, grads.up] if options.is_pair else grads.gate_up.tensor_split(options.parts, dim=1)
        )
        for part, out in zip(dpreact_colwise, outs, strict=True):
            if out is not None:
                wgrad([part], tokens, wgrad_blocks, [out], backend)
    if grads.routing_weights is not None:
        row_values = concatenate([passes.add_weight_terms(terms, backend) for terms in all_terms])
        (pipeline or layer.dispatcher).combine_weights(row_values, grads.routing_weights)
    if pipeline is not None:
        _add_gradients(own_grads, grads)
        pipeline.finish()


for _overload in expert_mlp.overloads:
    ordering.protect(_overload)


def _open(routing: Sequence[Tensor], blocks: RowBlocks, options: Options) -> _Layer:
    group, backend, pipeline = options.group, options.backend, None
    dispatcher = open_dispatcher(
        routing if options.chunks == 1 else routing[:-1], blocks.rows, group, backend
    )
    if group is not None and options.chunks > 1:
        pipeline = open_pipeline(dispatcher, routing[1], options.chunks, group, backend)
    token_of_row = routing[2] if group is None else None
    return _Layer(dispatcher, blocks, token_of_row, used_rows(routing[0]), options, pipeline)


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


def _dispatch(
    layer: _Layer, tokens: Tensor, formats: Formats, *, rowwise: bool = True, colwise: bool
) -> Operands:
    """Tokens to their experts' rows. Colwise blocks span one expert's tokens, so they are cast last."""
    dispatcher, blocks, token_of_row, _, options = layer[:5]
    recipe, backend = RECIPES[options.recipe], options.backend
    to_operands = partial(cast, rowwise=rowwise, colwise=colwise, blocks=blocks)
    if options.is_sorted and (formats.is_blockwise or _is_dense_bf16(tokens)):
        return to_operands(tokens, formats, recipe.rule, backend)
    if formats.through_nvfp4 and token_of_row is not None and not options.adapts_gate_up:
        # A row's rounding is its token's, so it is done once and not k times.
        rounded = to_operands(tokens, formats, recipe.rule, backend, rowwise=True).rowwise
        dispatcher.dispatch(rounded.data, rows := _empty_rows(tokens, blocks.rows, tokens.shape[1]), None)
        return Operands(
            rounded._replace(data=rows), rounded._replace(data=rows, transposed=True) if colwise else None
        )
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


def _combine(
    layer: _Layer, terms: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    """`out` is what this returned for the chunk before."""
    if layer.options.is_sorted and len(terms) == 1 and terms[0].dtype == dtype:
        kernels(layer.options.backend).clear_tail(terms[0], layer.used)
        return terms[0]
    out = terms[0].new_empty(shape, dtype=dtype) if out is None else out
    if layer.pipeline is None:
        layer.dispatcher.combine(terms, None, out)
    else:
        layer.pipeline.combine(layer.number, terms, out)
    return out


def _keeps_colwise(options: Options) -> bool:
    """Blockwise rows from other ranks are transposed in backward, which needs no padding until then."""
    return options.keeps_rows and (options.is_sorted or not RECIPES[options.recipe].x.is_blockwise)


def _keep_rows(tokens: Operands, options: Options) -> tuple[Buffers, Buffers]:
    """`Saved.rows` and `Saved.adapter_rows`."""
    is_kept = options.group is None or (options.keeps_rows and tokens.uncast is None)
    return (
        save((tokens.colwise or tokens.rowwise) if options.keeps_rows else None),
        save(tokens.for_adapters if options.trains_gate_up_a and not is_kept else None),
    )


def _kept_gate_up(saved: Saved, formats: Formats) -> WeightCasts:
    kept = [w for w in (saved.gate_up, saved.up) if w.data is not None]
    return WeightCasts([], [restore(w, formats, colwise=True) for w in kept])


def _rows_for_wgrad(chunks: Sequence[_Layer], x: Tensor, kept: Buffers, hidden: int) -> Operand:
    layer, recipe = chunks[0], RECIPES[chunks[0].options.recipe]
    formats, is_colwise = recipe.x, _keeps_colwise(layer.options)
    if shares := [chunk.share for chunk in chunks if chunk.share is not None]:
        joined = shares[0].empty(formats, hidden)
        for chunk, share in zip(chunks, shares, strict=True):
            share.transpose(_restore_rowwise(chunk, kept), joined, formats, recipe.rule)
        return joined
    if not layer.options.keeps_rows:
        return _dispatch(layer, x, formats, rowwise=False, colwise=True).colwise
    rows = restore(kept, formats, colwise=is_colwise)
    return rows if is_colwise else _transpose(layer, rows, formats, hidden)


def _rows_for_adapter(chunk: _Layer, x: Tensor, saved: Saved) -> Operand:
    """On one rank, the tokens that they are gathered from."""
    if chunk.options.group is None:
        return as_bf16(x)
    return _restore_rowwise(chunk, saved.rows if saved.adapter_rows.data is None else saved.adapter_rows)


def _restore_rowwise(chunk: _Layer, kept: Buffers) -> Operand:
    """What `Operands.for_adapters` was."""
    formats = RECIPES[chunk.options.recipe].x
    whole = restore(kept, formats if formats.is_blockwise else RECIPES["bf16"].x, colwise=False)
    return own_rows(whole, chunk.number, chunk.options.chunks)


def _transpose(layer: _Layer, rowwise: Operand, formats: Formats, width: int) -> Operand:
    """Only narrow rows arrive from other ranks, so the colwise operand is cast from those."""
    colwise = empty_operand(rowwise.scale, (layer.blocks.rows, width), formats, layer.blocks, colwise=True)
    recast_fp8(rowwise, colwise, layer.blocks, RECIPES[layer.options.recipe].rule, layer.options.backend)
    return colwise


# Chunks. With one, each of these does nothing.


def _split(layer: _Layer, routing: Sequence[Tensor], *, for_wgrad: bool = False) -> list[_Layer]:
    if layer.pipeline is None:
        return [layer]
    options, offs = layer.options, [routing[-1][index] for index in range(layer.options.chunks)]
    blocks = [
        plan_blocks(own, layer.blocks.rows // len(offs), options.backend, used_rows(own)) for own in offs
    ]
    shares: Sequence[Share | None] = [None] * len(offs)
    if for_wgrad:
        is_blockwise = RECIPES[options.recipe].x.is_blockwise
        shares = plan_shares(routing[-1], blocks, layer.blocks, is_blockwise, options.backend)
    return [
        layer._replace(blocks=blocks[index], used=used_rows(own), number=index, share=shares[index])
        for index, own in enumerate(offs)
    ]


def _send_ahead(layer: _Layer, tokens: Tensor, formats: Formats) -> Operand | None:
    """Where all chunks' rows will arrive."""
    if layer.pipeline is None:
        return None
    chunks, rows, width = layer.options.chunks, layer.blocks.rows, tokens.shape[1]
    if formats.is_blockwise:
        arriving = empty_blockwise(tokens, 1, rows // chunks, chunks * round_up(width, BLOCK), 1)
    else:
        arriving = as_bf16(_empty_rows(tokens, rows, width))
    layer.pipeline.start(tokens, arriving, RECIPES[layer.options.recipe])
    return arriving


def _receive(chunk: _Layer, arriving: Operand | None, joined: passes.Joined | None = None) -> Operands | None:
    """Wait for the chunk's rows. Those of dy also take their place in wgrad's operand."""
    if chunk.pipeline is None or arriving is None:
        return None
    chunk.pipeline.advance()
    rows, recipe = own_rows(arriving, chunk.number, chunk.options.chunks), RECIPES[chunk.options.recipe]
    if joined is None or joined.dy is None:
        return Operands(rows, None)
    joined.share.transpose(rows, joined.dy, recipe.dy, recipe.rule)
    return Operands(rows, joined.dy)


def _empty_joined(
    chunk: _Layer, wanted: passes.Wanted, hidden: int, width: int, preact_width: int
) -> passes.Joined | None:
    if (share := chunk.share) is None:
        return None
    recipe, parts = RECIPES[chunk.options.recipe], chunk.options.parts
    return passes.Joined(
        share.empty(recipe.dy, hidden) if wanted.down else None,
        share.empty(recipe.x, width) if wanted.down else None,
        [share.empty(recipe.dy, preact_width // parts) for _ in range(parts * wanted.gate_up)],
        share,
    )


def _own_gradients(like: Tensor, grads: Gradients, chunks: int) -> list[Gradients]:
    """Those of biases and adapters are small, so each chunk has its own, in float32."""
    if chunks == 1:
        return [grads]
    layouts = {name: getattr(grads.wanted, name) for name in _SMALL_INPUTS}
    wide = {name: each and (each[0], torch.float32, each[2]) for name, each in layouts.items()}
    return [Gradients(like, grads.wanted._replace(**wide)) for _ in range(chunks)]


def _add_gradients(own: Sequence[Gradients], grads: Gradients) -> None:
    for name in _SMALL_INPUTS:
        if (out := getattr(grads, name)) is not None:
            out.copy_(reduce(Tensor.add_, (getattr(each, name) for each in own)))


def _join_adapters(adapters: Sequence[lora.Adapter]) -> lora.Adapter:
    return adapters[0]._replace(u=_concatenate([each.u for each in adapters]))


def _concatenate(runs: Sequence[Any]) -> Tensor | None:
    return None if runs[0] is None else concatenate(runs)
