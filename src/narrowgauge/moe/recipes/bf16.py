"""The fused layer in bfloat16. `FusedRecipe` describes each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.gemm.products import products
from narrowgauge.moe.kernels import Hidden, empty_activations, kernels
from narrowgauge.moe.recipes.step import Gradients, Step

JOINED_MULTIPLE, NATIVE_DTYPE, TENSORS_PER_CAST = 1, torch.bfloat16, 1


def empty_kept(parts: Sequence[Tensor]) -> list[Tensor]:
    return [part.new_empty(part.shape, dtype=torch.bfloat16) for part in parts]


def empty_inputs(x: Tensor, rows: int) -> list[Tensor]:
    return [x.new_empty((rows, x.shape[1]), dtype=torch.bfloat16)]


def cast_weights(
    parts: Sequence[Tensor], dtype: torch.dtype, backend: str, *, forward: bool, backward: bool
) -> tuple[list[Tensor], list[Tensor]]:
    casts = [part.to(NATIVE_DTYPE, memory_format=torch.contiguous_format) for part in parts]
    return casts, casts


def forward(
    step: Step, gate_up: Sequence[Tensor], down: Sequence[Tensor], hidden: Hidden, rows: Tensor
) -> list[Tensor]:
    multiply = products(step.backend).bf16_mm
    tokens = _dispatch(step, step.tokens)
    for weight, part in zip(gate_up, hidden, strict=True):
        multiply(tokens, weight.mT, step.blocks, None, part)
    kept = [tokens] if step.traffic.keeps_rows else []
    del tokens
    activations = empty_activations(hidden)
    kernels(step.backend).swiglu(hidden, step.row_weights, activations, step.traffic.used)
    multiply(activations, down[0].mT, step.blocks, None, rows)
    return kept


def backward(
    step: Step,
    inputs: Sequence[Tensor],
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    hidden: Hidden,
    gradients: Gradients,
) -> Tensor:
    gemms, passes, blocks = products(step.backend), kernels(step.backend), step.blocks
    grad_rows, grad_activations = _dispatch(step, step.tokens), empty_activations(hidden)
    gemms.bf16_mm(grad_rows, down[0], blocks, None, grad_activations)
    grad_hidden = [part.new_empty(part.shape) for part in hidden]
    activations = None if gradients.down is None else empty_activations(hidden)
    grad_weights = passes.swiglu_backward(
        grad_activations, hidden, step.row_weights, grad_hidden, activations, step.traffic.used
    )
    if gradients.down is not None and activations is not None:
        gemms.bf16_weight_grad(grad_rows, activations, blocks, gradients.down)
    del grad_rows, grad_activations, activations

    if gradients.gate_up:
        tokens = inputs[0] if step.traffic.keeps_rows else _dispatch(step, inputs[0])
        for part, out in zip(grad_hidden, gradients.gate_up, strict=True):
            gemms.bf16_weight_grad(part, tokens, blocks, out)
        del tokens
    if gradients.x is not None:
        grad_tokens = [step.empty_rows(step.tokens.shape[1]) for _ in hidden]
        for part, weight, out in zip(grad_hidden, gate_up, grad_tokens, strict=True):
            gemms.bf16_mm(part, weight, blocks, None, out)
        step.traffic.combine(grad_tokens, gradients.x)
    return grad_weights


def _dispatch(step: Step, tokens: Tensor) -> Tensor:
    rows = step.empty_rows(tokens.shape[1])
    step.traffic.dispatch(tokens, rows)
    return rows
