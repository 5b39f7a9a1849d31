"""The fused layer's launches, from weights that are already cast. On one rank they are replayed."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks, plan_blocks
from narrowgauge.core.replay import replayable
from narrowgauge.moe.recipes import FUSED_RECIPES
from narrowgauge.moe.recipes.step import Gradients, Step
from narrowgauge.moe.traffic import open_traffic


def forward(
    x: Tensor,
    weights: Tensor,
    indices: list[Tensor],
    gate_up: list[Tensor],
    down: list[Tensor],
    rows: int,
    width: int,
    parts: int,
    group: str | None,
    recipe: str,
    backend: str,
) -> list[Tensor]:
    """The output, the table of row blocks, SwiGLU's input, the rows' weights, and any rows that arrived."""
    traffic = open_traffic(indices, rows, group, backend)
    blocks = plan_blocks(indices[0], rows, backend, traffic.used)
    step = Step(x, traffic.dispatch_weights(weights), traffic, blocks, backend)
    hidden = empty_hidden(x, rows, width, parts)
    results, out = step.empty_rows(x.shape[1]), x.new_empty(x.shape)
    inputs = FUSED_RECIPES[recipe].forward(step, gate_up, down, hidden, results)
    traffic.combine([results], out)
    return [out, blocks.table, *hidden, step.row_weights, *inputs]


def backward(
    grad: Tensor,
    row_weights: Tensor,
    indices: list[Tensor],
    table: Tensor,
    inputs: list[Tensor],
    hidden: list[Tensor],
    gate_up: list[Tensor],
    down: list[Tensor],
    width: int,
    group: str | None,
    recipe: str,
    backend: str,
    *wanted: Any,
) -> list[Tensor]:
    """The routing weights' gradient, then the `wanted` ones of `empty_gradients`."""
    rows, experts = len(row_weights), len(indices[0])
    traffic = open_traffic(indices, rows, group, backend)
    step = Step(grad, row_weights, traffic, RowBlocks(table, rows, experts), backend)
    gradients = empty_gradients(grad, experts, width, len(hidden), *wanted)
    grad_weights = FUSED_RECIPES[recipe].backward(step, inputs, gate_up, down, hidden, gradients)
    return [traffic.combine_weights(grad_weights), *gradients.given()]


def empty_hidden(x: Tensor, rows: int, width: int, parts: int) -> list[Tensor]:
    return [x.new_empty((rows, 2 // parts * width), dtype=torch.bfloat16) for _ in range(parts)]


def empty_gradients(
    x: Tensor,
    experts: int,
    width: int,
    parts: int,
    wants_x: bool,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
) -> Gradients:
    part = (experts, 2 // parts * width, x.shape[1])
    return Gradients(
        x.new_empty(x.shape) if wants_x else None,
        [] if gate_up_dtype is None else [x.new_empty(part, dtype=gate_up_dtype) for _ in range(parts)],
        None if down_dtype is None else x.new_empty((experts, x.shape[1], width), dtype=down_dtype),
    )


replayed_forward, replayed_backward = replayable(forward), replayable(backward)
