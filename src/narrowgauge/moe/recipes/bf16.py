"""The fused layer in bfloat16. Backward gathers the tokens again. `FusedRecipe` describes each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.gemm.products import products
from narrowgauge.moe.kernels import Hidden, empty_activations, kernels
from narrowgauge.moe.recipes.step import Gradients, Step

JOINED_MULTIPLE, NATIVE_DTYPE, TENSORS_PER_CAST = 1, torch.bfloat16, 1


def empty_kept(parts: Sequence[Tensor]) -> list[Tensor]:
    return [part.new_empty(part.shape, dtype=torch.bfloat16) for part in parts]


def cast_weights(
    parts: Sequence[Tensor], dtype: torch.dtype, backend: str, *, forward: bool, backward: bool
) -> tuple[list[Tensor], list[Tensor]]:
    casts = [part.to(NATIVE_DTYPE, memory_format=torch.contiguous_format) for part in parts]
    return casts, casts


def forward(
    step: Step, gate_up: Sequence[Tensor], down: Sequence[Tensor], hidden: Hidden, rows: Tensor
) -> None:
    multiply = products(step.backend).bf16_mm
    tokens = _gather(step, step.x)
    for weight, part in zip(gate_up, hidden, strict=True):
        multiply(tokens, weight.mT, step.blocks, None, part)
    del tokens
    activations = empty_activations(hidden)
    kernels(step.backend).swiglu(hidden, step.row_weights, activations)
    multiply(activations, down[0].mT, step.blocks, None, rows)


def backward(
    step: Step,
    grad: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    hidden: Hidden,
    gradients: Gradients,
) -> Tensor:
    gemms, passes, blocks = products(step.backend), kernels(step.backend), step.blocks
    grad_rows, grad_activations = _gather(step, grad), empty_activations(hidden)
    gemms.bf16_mm(grad_rows, down[0], blocks, None, grad_activations)
    grad_hidden = [torch.empty_like(part) for part in hidden]
    activations = None if gradients.down is None else empty_activations(hidden)
    grad_weights = passes.swiglu_backward(
        grad_activations, hidden, step.row_weights, grad_hidden, activations
    )
    if gradients.down is not None and activations is not None:
        gemms.bf16_weight_grad(grad_rows, activations, blocks, gradients.down)
    del grad_rows, grad_activations, activations

    if gradients.gate_up:
        tokens = _gather(step, step.x)
        for part, out in zip(grad_hidden, gradients.gate_up, strict=True):
            gemms.bf16_weight_grad(part, tokens, blocks, out)
        del tokens
    if gradients.x is not None:
        grad_tokens = [step.empty_rows(step.x.shape[1]) for _ in hidden]
        for part, weight, out in zip(grad_hidden, gate_up, grad_tokens, strict=True):
            gemms.bf16_mm(part, weight, blocks, None, out)
        passes.sum_rows(grad_tokens, step.row_of_slot, gradients.x)
    return grad_weights


def _gather(step: Step, tokens: Tensor) -> Tensor:
    rows = step.empty_rows(tokens.shape[1])
    kernels(step.backend).gather_rows(tokens, step.token_of_row, rows)
    return rows
