"""The fused layer on FP8 tensor cores, with the blocks of `grouped_mm`'s recipe.

A weight gradient's blocks run across one expert's tokens, so its operands are cast only once the rows are
sorted. `FusedRecipe` describes each function.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, round_up
from narrowgauge.core.operand import Operand, as_tensors, empty_blockwise, squares
from narrowgauge.core.replay import replayable
from narrowgauge.gemm.products import products
from narrowgauge.moe.kernels import BackwardCasts, Hidden, empty_activations, kernels
from narrowgauge.moe.recipes.step import Gradients, Step
from narrowgauge.quant.blockwise.cast import cast_fp8


@dataclass(frozen=True)
class Fp8Recipe:
    rule: str
    JOINED_MULTIPLE, NATIVE_DTYPE, TENSORS_PER_CAST = BLOCK, None, 2

    def empty_kept(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Backward sums over all the parts at once, so their panels follow one another."""
        experts, outputs, inputs = parts[0].shape
        return as_tensors(
            empty_blockwise(parts[0], experts, inputs, len(parts) * round_up(outputs, BLOCK), BLOCK)
        )

    def empty_inputs(self, x: Tensor, rows: int) -> list[Tensor]:
        return as_tensors(empty_blockwise(x, 1, rows, x.shape[1], 1))

    def cast_weights(
        self, parts: Sequence[Tensor], dtype: torch.dtype, backend: str, *, forward: bool, backward: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        casts = _cast_weights(list(parts), self, dtype, backend, forward, backward)
        count = len(parts) * self.TENSORS_PER_CAST if forward else 0
        return casts[:count], casts[count:]

    def forward(
        self, step: Step, gate_up: Sequence[Tensor], down: Sequence[Tensor], hidden: Hidden, rows: Tensor
    ) -> list[Tensor]:
        multiply, traffic = products(step.backend).fp8_mm, step.traffic
        tokens = _by_token(step, step.tokens.shape[1])
        traffic.dispatch_fp8(step.tokens, tokens, None, step.blocks, self.rule)
        for index, part in enumerate(hidden):
            multiply(tokens, squares(*gate_up[2 * index : 2 * index + 2]), step.blocks, None, part)
        kept = as_tensors(tokens) if traffic.keeps_rows else []
        del tokens
        activations = _by_token(step, hidden[0].shape[1] * len(hidden) // 2)
        kernels(step.backend).swiglu_fp8(hidden, step.row_weights, activations, self.rule, traffic.used)
        multiply(activations, squares(*down), step.blocks, None, rows)
        return kept

    def backward(
        self,
        step: Step,
        inputs: Sequence[Tensor],
        gate_up: Sequence[Tensor],
        down: Sequence[Tensor],
        hidden: Hidden,
        gradients: Gradients,
    ) -> Tensor:
        gemms, blocks, width = products(step.backend), step.blocks, step.tokens.shape[1]
        grad_weights, casts = self._through_down(step, squares(*down), hidden, gradients)
        if gradients.gate_up:
            tokens = _by_channel(step, width, BLOCK)
            step.traffic.recall_fp8(inputs, tokens, blocks, self.rule)
            for part, out in zip(casts.by_channel, gradients.gate_up, strict=True):
                gemms.fp8_weight_grad(part, tokens, blocks, out)
            del tokens
        if gradients.x is not None and casts.by_token is not None:
            grad_tokens = step.empty_rows(width)
            gemms.fp8_mm(casts.by_token, squares(*gate_up), blocks, None, grad_tokens)
            step.traffic.combine([grad_tokens], gradients.x)
        return grad_weights

    def _through_down(
        self, step: Step, down: Operand, hidden: Hidden, gradients: Gradients
    ) -> tuple[Tensor, BackwardCasts]:
        """Fills down's gradient. Returns that of the rows' weights, and that of `hidden`, cast."""
        gemms, blocks, grad = products(step.backend), step.blocks, step.tokens
        by_token = _by_token(step, grad.shape[1])
        by_channel = None if gradients.down is None else _by_channel(step, grad.shape[1], 1)
        step.traffic.dispatch_fp8(grad, by_token, by_channel, blocks, self.rule)
        grad_activations = empty_activations(hidden)
        gemms.fp8_mm(by_token, down, blocks, None, grad_activations)
        del by_token

        part_width = hidden[0].shape[1]
        casts = BackwardCasts(
            None if gradients.x is None else _by_token(step, len(hidden) * round_up(part_width, BLOCK)),
            [_by_channel(step, part_width, 1) for _ in gradients.gate_up],
            None if gradients.down is None else _by_channel(step, grad_activations.shape[1], BLOCK),
        )
        grad_weights = kernels(step.backend).swiglu_backward_fp8(
            grad_activations, hidden, step.row_weights, blocks, casts, self.rule
        )
        if gradients.down is not None and by_channel and casts.activations:
            gemms.fp8_weight_grad(by_channel, casts.activations, blocks, gradients.down)
        return grad_weights, casts._replace(activations=None)


@replayable
def _cast_weights(
    parts: list[Tensor], recipe: Fp8Recipe, dtype: torch.dtype, backend: str, forward: bool, backward: bool
) -> list[Tensor]:
    """Forward's operands, then backward's."""
    for_forward, for_backward = [], recipe.empty_kept(parts) if backward else []
    transposes = squares(*for_backward).split(len(parts)) if backward else [None] * len(parts)
    for part, columns in zip(parts, transposes, strict=True):
        experts, outputs, inputs = part.shape
        rows = empty_blockwise(part, experts, outputs, inputs, BLOCK) if forward else None
        cast_fp8(part, rows, columns, backend=backend, rule=recipe.rule, via=dtype)
        for_forward += as_tensors(rows) if rows else []
    return for_forward + for_backward


def _by_token(step: Step, width: int) -> Operand:
    return empty_blockwise(step.tokens, 1, step.blocks.rows, width, 1)


def _by_channel(step: Step, width: int, height: int) -> Operand:
    return empty_blockwise(step.tokens, 1, width, step.blocks.capacity * BLOCK, height)
