"""The passes between an expert MLP's GEMMs. Each ends in operands: from its own kernel, or else by a cast."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, ceil_div, round_up
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import BF16, Operand, as_bf16
from narrowgauge.gemm.backends import decode_rows, sum_groups
from narrowgauge.gemm.grouped_linear import fprop
from narrowgauge.gemm.problem import Epilogue, Gemm, Streamed
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.kernels import BackwardOperands, kernels
from narrowgauge.moe.parallel.joining import Share
from narrowgauge.quant.operands import Operands, cast, empty_operand
from narrowgauge.quant.recipe import Recipe
from narrowgauge.runtime.context import log


class Wanted(NamedTuple):
    """Which gradients."""

    x: bool  # or an adapter's on gate_up, which reads the same operand
    gate_up: bool
    down: bool


class Rows(NamedTuple):
    """What the activation's passes need to know of the layer, both ways."""

    weights: Tensor  # each row's routing weight
    blocks: RowBlocks
    used: Tensor | None
    activation: Activation
    recipe: Recipe
    backend: str


class Joined(NamedTuple):
    """The colwise operands of all chunks that are wanted, and the share of them that one chunk fills."""

    dy: Operand | None
    act: Operand | None
    dpreact: Sequence[Operand]  # for each part
    share: Share


def project_and_activate(
    x: Operand, gate_up: Sequence[Operand | Streamed], epilogue: Epilogue, preact: Tensor, layer: Rows
) -> Operands:
    """Fills `preact`. Returns its activation times each row's routing weight, as down's left operand."""
    row_weights, blocks, used, activation, recipe, backend = layer
    shape = (preact.shape[0], preact.shape[1] // 2 if activation.gated else preact.shape[1])
    is_cast = recipe.x.is_blockwise
    act = empty_operand(preact, shape, recipe.x, blocks) if is_cast else as_bf16(preact.new_empty(shape))
    if is_cast and backend == "hopper" and len(gate_up) == 1:
        from narrowgauge.moe.kernels import gated_gemm

        assert isinstance(gate_up[0], Operand)  # no blockwise recipe streams
        problem = Gemm(x, gate_up[0], blocks, preact, epilogue)
        if (reason := gated_gemm.decline(problem, activation)) is None:
            gated_gemm.run(problem, row_weights, activation, act, recipe.rule)
            return Operands(act, None)
        log.debug("the activation is a pass of its own, because %s", reason)
    fprop(x, gate_up, blocks, preact, backend, epilogue.bias, None, epilogue.low_rank)
    kernels(backend).activate([preact], row_weights, activation, act, recipe.rule, used)
    if is_cast:
        return Operands(act, None)
    return cast(act.data, recipe.x, recipe.rule, backend, rowwise=True, colwise=False, blocks=blocks)


def activate_backward(
    dact: Tensor,
    preact: Tensor,
    layer: Rows,
    parts: int,
    wanted: Wanted,
    dbias: Tensor | None,
    weight_terms: Tensor,
    joined: Joined | None = None,
) -> BackwardOperands:
    """Also fills the gradient of gate_up's bias, and the activation's share of `weight_terms`.

    For a chunk, the colwise results are those of `joined`.
    """
    row_weights, blocks, used, activation, recipe, backend = layer
    rows, width = dact.shape
    out, rule = BackwardOperands([], [], None), recipe.rule
    if recipe.dy.is_blockwise:
        part = (rows, preact.shape[1] // parts)
        both = (rows, parts * round_up(part[1], BLOCK))
        for_dgrad = [empty_operand(dact, both, recipe.dy, blocks)] if wanted.x else []
        # The kernel copies 16 bytes at a time, with 32-bit offsets, and casts the gate and up apart.
        spans_both = parts == 1 and activation.gated and not activation.interleaved and width % BLOCK != 0
        is_fused = backend == "hopper" and width % 16 == 0 and width < 2**23 and not spans_both
        if is_fused and joined is not None:
            out, blocks = BackwardOperands(for_dgrad, joined.dpreact, joined.act), joined.share.spread
        else:
            out = BackwardOperands(
                for_dgrad,
                [
                    empty_operand(dact, part, recipe.dy, blocks, colwise=True)
                    for _ in range(parts * wanted.gate_up)
                ],
                empty_operand(dact, dact.shape, recipe.x, blocks, colwise=True) if wanted.down else None,
            )
        if is_fused:
            # The kernel skips the other chunks' blocks, which the sum does not.
            new, summed = (
                (dact.new_empty, blocks) if joined is None else (dact.new_zeros, joined.share.joined)
            )
            block_sums = (
                None if dbias is None else new((blocks.capacity, preact.shape[1]), dtype=torch.float32)
            )
            kernels(backend).activate_backward_fp8(
                dact, preact, row_weights, activation, blocks, out, block_sums, weight_terms, rule
            )
            if dbias is not None and block_sums is not None:
                sum_groups(block_sums, summed, dbias, backend, of_blocks=True)
            return out

    dpreact, act = preact.new_empty(preact.shape), dact.new_empty(dact.shape) if wanted.down else None
    kernels(backend).activate_backward(
        dact, [preact], row_weights, activation, [dpreact], act, weight_terms, used
    )
    if dbias is not None:
        sum_groups(dpreact, blocks, dbias, backend)
    rowwise: Sequence[Operand | bool] = out.rowwise[0].split(parts) if out.rowwise else [wanted.x] * parts
    colwise: Sequence[Operand | bool] = out.colwise or [wanted.gate_up] * parts
    casts = [
        cast(part, recipe.dy, rule, backend, rowwise=rowwise[i], colwise=colwise[i], blocks=blocks)
        for i, part in enumerate(dpreact.tensor_split(parts, dim=1))
    ]
    act_target = out.act_colwise or wanted.down
    out = BackwardOperands(
        out.rowwise or [each.rowwise for each in casts if each.rowwise],
        [each.colwise for each in casts if each.colwise],
        None
        if act is None
        else cast(act, recipe.x, rule, backend, rowwise=False, colwise=act_target, blocks=blocks).colwise,
        None if recipe.dy.is_blockwise else dpreact,
    )
    if joined is None:
        return out
    for own, target in zip([*out.colwise, out.act_colwise], [*joined.dpreact, joined.act], strict=True):
        if own is not None and target is not None:
            joined.share.place(own, target)
    return out._replace(colwise=joined.dpreact, act_colwise=joined.act)


def bias_backward(
    dy: Operand,
    row_weights: Tensor,
    bias: Tensor,
    blocks: RowBlocks,
    dbias: Tensor | None,
    weight_terms: Tensor,
    backend: str,
) -> None:
    """For down's bias, which each row adds times its routing weight. It fills the last of `weight_terms`."""
    if not dy.is_blockwise and dy.format != BF16:
        dy, _ = decode_rows(dy, blocks.ends(), backend)
    block_sums = row_weights.new_empty((blocks.capacity, bias.shape[1]))
    own_terms = weight_terms[weight_terms.shape[0] - ceil_div(bias.shape[1], BLOCK) :]
    kernels(backend).bias_backward(dy, row_weights, bias.contiguous(), blocks, block_sums, own_terms)
    if dbias is not None:
        sum_groups(block_sums, blocks, dbias, backend, of_blocks=True)


def empty_weight_terms(dact: Tensor, bias_width: int = 0) -> Tensor:
    """Each 128 columns' share of each routing weight's gradient. They are added later, in a fixed order."""
    terms = ceil_div(dact.shape[1], BLOCK) + ceil_div(bias_width, BLOCK)
    return dact.new_empty((terms, dact.shape[0]), dtype=torch.float32)


def add_weight_terms(terms: Tensor, backend: str) -> Tensor:
    out = terms.new_empty(terms.shape[1])
    kernels(backend).add_terms(terms, out)
    return out
