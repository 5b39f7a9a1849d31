"""A grouped linear layer, `y = x @ w[g].T + bias[g]`, in any recipe. `quant/recipe.py` has its GEMMs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import BF16, Operand
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import blackwell, weights
from narrowgauge.gemm.backends import gemm, sum_groups
from narrowgauge.gemm.problem import Epilogue
from narrowgauge.gemm.weights import WeightCasts, cast_weight
from narrowgauge.quant.operands import Buffers, cast, restore, save
from narrowgauge.quant.recipe import RECIPES, UNFOLDED_MXFP8
from narrowgauge.runtime.op import operation


def resolve_recipe(name: str, exact: bool, device: torch.device, backend: str) -> str:
    """The key in RECIPES of what runs when a user asks for one of NAMES."""
    unfolded = name == "mxfp8" and (exact or blackwell.is_available(device, backend))
    return UNFOLDED_MXFP8 if unfolded else name


def fprop(
    x: Operand,
    w: Sequence[Operand],
    blocks: RowBlocks,
    y: Tensor,
    backend: str,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
) -> None:
    """Each part of the weights fills its own columns of y."""
    biases = [None] * len(w) if bias is None else bias.tensor_split(len(w), dim=1)
    for part, out, own_bias in zip(w, y.tensor_split(len(w), dim=1), biases, strict=True):
        gemm(x, part, blocks, out, backend, epilogue=Epilogue(own_bias, None if bias is None else bias_scale))


def dgrad(
    dy: Sequence[Operand], w: Sequence[Operand], blocks: RowBlocks, dx: Sequence[Tensor], backend: str
) -> None:
    """One term of x's gradient for each of `WeightCasts.dgrad`."""
    for left, right, out in zip(dy, w, dx, strict=True):
        gemm(left, right, blocks, out, backend)


def wgrad(dy: Sequence[Operand], x: Operand, blocks: RowBlocks, dw: Sequence[Tensor], backend: str) -> None:
    for left, out in zip(dy, dw, strict=True):
        gemm(left, x, blocks, out, backend)


class Inputs(NamedTuple):
    x: Tensor  # (M, K), in bfloat16 if the recipe's x is
    w: Tensor  # (groups, K, N)
    bias: Tensor | None
    offs: Tensor


class Options(NamedTuple):
    recipe: str
    via: torch.dtype  # x and w count as rounded to it
    out_dtype: torch.dtype
    groups: int
    keeps_x_cast: bool
    keeps_w_cast: bool
    may_reuse: bool  # it is part of an expert layer, so `cast_weights` applies
    backend: str


class Saved(NamedTuple):
    table: Tensor
    x_colwise: Buffers
    w_colwise: Buffers


def _read_in_backward(inputs: Inputs, options: Options) -> tuple[Tensor | None, ...]:
    x, w, _, _ = inputs
    is_x_own_cast = RECIPES[options.recipe].x.rowwise == BF16
    return (
        x if is_x_own_cast else None,
        w if x.requires_grad and not options.keeps_w_cast else None,
        None,
        None,
    )


def _reused(inputs: Inputs, options: Options) -> WeightCasts | None:
    if not options.may_reuse or inputs.w is None or not weights.is_reusing():
        return None
    return weights.reused([inputs.w.mT], RECIPES[options.recipe], options.via, options.backend)


@operation("grouped_mm", keeps=_read_in_backward, cached=_reused)
def grouped_linear(inputs: Inputs, options: Options, w_casts: WeightCasts | None) -> tuple[Tensor, Saved]:
    x, w, bias, offs = inputs
    recipe, via, backend = RECIPES[options.recipe], options.via, options.backend
    blocks = plan_blocks(offs, x.shape[0], backend)
    w_casts = w_casts or cast_weight([w.mT], recipe, via, backend, fprop=True, dgrad=options.keeps_w_cast)
    x_casts = cast(
        x, recipe.x, recipe.rule, backend, rowwise=True, colwise=options.keeps_x_cast, blocks=blocks, via=via
    )
    y = x.new_empty((x.shape[0], w.shape[2]), dtype=options.out_dtype)
    fprop(x_casts.rowwise, w_casts.fprop, blocks, y, backend, bias)
    return y, Saved(
        blocks.table, save(x_casts.colwise), save(w_casts.dgrad[0] if options.keeps_w_cast else None)
    )


@grouped_linear.derivative
def _backward(
    grad: Tensor, inputs: Inputs, saved: Saved, grads: Inputs, options: Options, w_casts: WeightCasts | None
) -> None:
    recipe, backend = RECIPES[options.recipe], options.backend
    blocks = RowBlocks(saved.table, grad.shape[0], options.groups)
    wants_dx, wants_dw = grads.x is not None, grads.w is not None
    dy = cast(grad, recipe.dy, recipe.rule, backend, rowwise=wants_dx, colwise=wants_dw, blocks=blocks)
    if wants_dx:
        if options.keeps_w_cast:
            w = [restore(saved.w_colwise, recipe.w, colwise=True)]
        else:
            w = (
                w_casts or cast_weight([inputs.w.mT], recipe, options.via, backend, fprop=False, dgrad=True)
            ).dgrad
        dgrad([dy.rowwise], w, blocks, [grads.x], backend)
    if wants_dw:
        x = restore(saved.x_colwise if options.keeps_x_cast else Buffers(inputs.x), recipe.x, colwise=True)
        wgrad([dy.colwise], x, blocks, [grads.w.mT], backend)
    if grads.bias is not None:
        sum_groups(grad, blocks, grads.bias, backend)
