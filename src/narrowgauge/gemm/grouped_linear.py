"""A grouped linear layer, `y = x @ w[g].T + bias[g]`, in any recipe. `quant/recipe.py` has its GEMMs.

A dense layer is one group without `offs`. Its leading dimensions and its adapter are handled in here, since
each step outside would cost the host an autograd node.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import BF16, Operand, as_bf16
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import lora, weights
from narrowgauge.gemm.backends import gemm, sum_groups
from narrowgauge.gemm.problem import Epilogue, LowRank, Streamed
from narrowgauge.gemm.weights import Weight, WeightCasts, cast_weight, from_tensors
from narrowgauge.quant.frozen import Storage
from narrowgauge.quant.operands import Buffers, cast, restore, save
from narrowgauge.quant.recipe import RECIPES
from narrowgauge.runtime.op import Gradients, operation


def fprop(
    x: Operand,
    w: Sequence[Operand | Streamed],
    blocks: RowBlocks,
    y: Tensor,
    backend: str,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
    low_rank: LowRank | None = None,
) -> None:
    """Each part of the weights fills its own columns of y."""
    biases = [None] * len(w) if bias is None else bias.tensor_split(len(w), dim=1)
    terms: list[LowRank | None] = [None] * len(w)
    if low_rank is not None:
        terms = [LowRank(low_rank.left, right) for right in low_rank.right.tensor_split(len(w), dim=1)]
    for part, out, own_bias, term in zip(w, y.tensor_split(len(w), dim=1), biases, terms, strict=True):
        epilogue = Epilogue(own_bias, None if bias is None else bias_scale, low_rank=term)
        gemm(x, part, blocks, out, backend, epilogue=epilogue)


def dgrad(
    dy: Sequence[Operand],
    w: Sequence[Operand],
    blocks: RowBlocks,
    dx: Sequence[Tensor],
    backend: str,
    low_rank: LowRank | None = None,
) -> None:
    """One term of x's gradient for each of `WeightCasts.dgrad`. The first gets `low_rank`."""
    for index, (left, right, out) in enumerate(zip(dy, w, dx, strict=True)):
        gemm(left, right, blocks, out, backend, epilogue=Epilogue(low_rank=None if index else low_rank))


def wgrad(dy: Sequence[Operand], x: Operand, blocks: RowBlocks, dw: Sequence[Tensor], backend: str) -> None:
    for left, out in zip(dy, dw, strict=True):
        gemm(left, x, blocks, out, backend)


class Inputs(NamedTuple):
    x: Tensor  # (M, K), or a dense layer's contiguous (..., K). In bfloat16 if the recipe's x is
    w: Tensor  # (groups, K, N), or a frozen one's bytes
    bias: Tensor | None
    offs: Tensor | None
    w_scale: Tensor | None
    w_decode_scale: Tensor | None
    w_codes: Tensor | None
    # `DenseFactors`. They need x and the output in bfloat16
    a: Tensor | None
    b: Tensor | None


class Options(NamedTuple):
    recipe: str
    via: torch.dtype  # x and w count as rounded to it
    out_dtype: torch.dtype
    groups: int
    keeps_x_cast: bool
    keeps_w_cast: bool
    may_reuse: bool  # it is part of an expert layer, so `cast_weights` applies
    storage: Storage
    lora_scale: float
    backend: str


@dataclass
class Saved:
    table: Tensor
    x_colwise: Buffers
    w_colwise: Buffers
    adapter: lora.Adapter


def _read_in_backward(inputs: Inputs, options: Options) -> Inputs:
    is_x_own_cast = RECIPES[options.recipe].x.rowwise == BF16
    needs_x = (is_x_own_cast and inputs.w.requires_grad) or (inputs.a is not None and inputs.a.requires_grad)
    needs_w = inputs.x.requires_grad and not options.keeps_w_cast
    unread = ["bias", "offs", "a", "b", *(() if needs_x else ("x",)), *(() if needs_w else ("w",))]
    return inputs._replace(**dict.fromkeys(unread))  # type: ignore[arg-type]


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _weight(inputs: Inputs, options: Options) -> list[Weight]:
    return [from_tensors(inputs.w, inputs.w_scale, inputs.w_decode_scale, inputs.w_codes, options.storage).mT]


def _reused(inputs: Inputs, options: Options) -> WeightCasts | None:
    if not options.may_reuse or inputs.w is None or not weights.is_reusing():
        return None
    return weights.reused(_weight(inputs, options), RECIPES[options.recipe], options.via, options.backend)


@operation("grouped_mm", keeps=_read_in_backward, cached=_reused)
def grouped_linear(inputs: Inputs, options: Options, w_casts: WeightCasts | None) -> tuple[Tensor, Saved]:
    x, w = _as_rows(inputs.x), _weight(inputs, options)
    recipe, via, backend = RECIPES[options.recipe], options.via, options.backend
    offs = x.new_full((1,), x.shape[0], dtype=torch.int32) if inputs.offs is None else inputs.offs
    blocks = plan_blocks(offs, x.shape[0], backend)
    w_casts = w_casts or cast_weight(
        w, recipe, via, backend, fprop=True, dgrad=options.keeps_w_cast, blocks=blocks
    )
    x_casts = cast(
        x, recipe.x, recipe.rule, backend, rowwise=True, colwise=options.keeps_x_cast, blocks=blocks, via=via
    )
    adapter = lora.NO_ADAPTER
    if inputs.a is not None and inputs.b is not None:
        adapter = lora.forward(
            as_bf16(x), inputs.a[None], inputs.b[None], options.lora_scale, blocks, backend
        )
    y = x.new_empty((*inputs.x.shape[:-1], w[0].shape[1]), dtype=options.out_dtype)
    fprop(x_casts.rowwise, w_casts.fprop, blocks, _as_rows(y), backend, inputs.bias, low_rank=adapter.term)
    kept_w = w_casts.dgrad[0] if options.keeps_w_cast else None
    return y, Saved(blocks.table, save(x_casts.colwise), save(kept_w), adapter)


@grouped_linear.derivative
def _backward(
    grad: Tensor,
    inputs: Inputs,
    saved: Saved,
    grads: Gradients,
    options: Options,
    w_casts: WeightCasts | None,
) -> None:
    grad, recipe, backend = _as_rows(grad), RECIPES[options.recipe], options.backend
    blocks = RowBlocks(saved.table, grad.shape[0], options.groups)
    wants_dx, wants_dw = grads.wanted.x is not None, grads.wanted.w is not None
    dy = cast(grad, recipe.dy, recipe.rule, backend, rowwise=wants_dx, colwise=wants_dw, blocks=blocks)
    term = None
    if saved.adapter.u is not None:
        term = lora.backward([as_bf16(grad)], saved.adapter, options.lora_scale, None, blocks, backend)
        if grads.b is not None:
            lora.dense_gradient(grad, saved.adapter.u, grads.b, backend)
        if term is not None and grads.a is not None:
            lora.dense_gradient(_as_rows(inputs.x), term.left, grads.a.T, backend)
    if wants_dx:
        if options.keeps_w_cast:
            w = [restore(saved.w_colwise, recipe.w, colwise=True)]
        elif w_casts is not None:
            w = w_casts.dgrad
        else:
            parts = _weight(inputs, options)
            w = cast_weight(parts, recipe, options.via, backend, fprop=False, dgrad=True, blocks=blocks).dgrad
        dgrad([dy.rowwise], w, blocks, [_as_rows(grads.x)], backend, term)
        dy = dy._replace(rowwise=None)
        del w, saved.w_colwise
    if wants_dw:
        x = saved.x_colwise if options.keeps_x_cast else Buffers(_as_rows(inputs.x))
        wgrad([dy.colwise], restore(x, recipe.x, colwise=True), blocks, [grads.w.mT], backend)
    if grads.bias is not None:
        sum_groups(grad, blocks, grads.bias, backend)
