"""A grouped linear layer, `y = x @ w[g].T + bias[g]`, in any recipe. `quant/recipe.py` has its GEMMs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import BF16, Operand
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import weights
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
    x: Tensor  # (M, K), in bfloat16 if the recipe's x is
    w: Tensor  # (groups, K, N), or a frozen one's bytes
    bias: Tensor | None
    offs: Tensor
    w_scale: Tensor | None = None
    w_decode_scale: Tensor | None = None
    w_codes: Tensor | None = None


class Options(NamedTuple):
    recipe: str
    via: torch.dtype  # x and w count as rounded to it
    out_dtype: torch.dtype
    groups: int
    keeps_x_cast: bool
    keeps_w_cast: bool
    may_reuse: bool  # it is part of an expert layer, so `cast_weights` applies
    storage: Storage
    backend: str


@dataclass
class Saved:
    table: Tensor
    x_colwise: Buffers
    w_colwise: Buffers


def _read_in_backward(inputs: Inputs, options: Options) -> tuple[Tensor | None, ...]:
    x, w, _, _, *stored = inputs
    is_x_own_cast = RECIPES[options.recipe].x.rowwise == BF16
    return (
        x if is_x_own_cast and w.requires_grad else None,
        w if x.requires_grad and not options.keeps_w_cast else None,
        None,
        None,
        *stored,
    )


def _weight(inputs: Inputs, options: Options) -> list[Weight]:
    return [from_tensors(inputs.w, inputs.w_scale, inputs.w_decode_scale, inputs.w_codes, options.storage).mT]


def _reused(inputs: Inputs, options: Options) -> WeightCasts | None:
    if not options.may_reuse or inputs.w is None or not weights.is_reusing():
        return None
    return weights.reused(_weight(inputs, options), RECIPES[options.recipe], options.via, options.backend)


@operation("grouped_mm", keeps=_read_in_backward, cached=_reused)
def grouped_linear(inputs: Inputs, options: Options, w_casts: WeightCasts | None) -> tuple[Tensor, Saved]:
    x, offs, w = inputs.x, inputs.offs, _weight(inputs, options)
    recipe, via, backend = RECIPES[options.recipe], options.via, options.backend
    blocks = plan_blocks(offs, x.shape[0], backend)
    w_casts = w_casts or cast_weight(
        w, recipe, via, backend, fprop=True, dgrad=options.keeps_w_cast, blocks=blocks
    )
    x_casts = cast(
        x, recipe.x, recipe.rule, backend, rowwise=True, colwise=options.keeps_x_cast, blocks=blocks, via=via
    )
    y = x.new_empty((x.shape[0], w[0].shape[1]), dtype=options.out_dtype)
    fprop(x_casts.rowwise, w_casts.fprop, blocks, y, backend, inputs.bias)
    return y, Saved(
        blocks.table, save(x_casts.colwise), save(w_casts.dgrad[0] if options.keeps_w_cast else None)
    )


@grouped_linear.derivative
def _backward(
    grad: Tensor,
    inputs: Inputs,
    saved: Saved,
    grads: Gradients,
    options: Options,
    w_casts: WeightCasts | None,
) -> None:
    recipe, backend = RECIPES[options.recipe], options.backend
    blocks = RowBlocks(saved.table, grad.shape[0], options.groups)
    wants_dx, wants_dw = grads.wanted.x is not None, grads.wanted.w is not None
    dy = cast(grad, recipe.dy, recipe.rule, backend, rowwise=wants_dx, colwise=wants_dw, blocks=blocks)
    if wants_dx:
        if options.keeps_w_cast:
            w = [restore(saved.w_colwise, recipe.w, colwise=True)]
        elif w_casts is not None:
            w = w_casts.dgrad
        else:
            parts = _weight(inputs, options)
            w = cast_weight(parts, recipe, options.via, backend, fprop=False, dgrad=True, blocks=blocks).dgrad
        dgrad([dy.rowwise], w, blocks, [grads.x], backend)
        dy = dy._replace(rowwise=None)
        del w, saved.w_colwise
    if wants_dw:
        x = restore(saved.x_colwise if options.keeps_x_cast else Buffers(inputs.x), recipe.x, colwise=True)
        wgrad([dy.colwise], x, blocks, [grads.w.mT], backend)
    if grads.bias is not None:
        sum_groups(grad, blocks, grads.bias, backend)
