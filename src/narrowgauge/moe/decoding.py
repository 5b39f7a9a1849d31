"""The experts of a few tokens without gradients, as in `generate`, which waits for the host.

So few slots seldom share an expert, and sorting them would save nothing. Each slot is a row of its own, and
four launches give the bits of the ten that `mlp.py` makes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.operand import as_bf16
from narrowgauge.gemm.problem import Epilogue
from narrowgauge.gemm.weights import Weight, can_stream, to_tensors
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.mlp import Options
from narrowgauge.moe.routing import check_ids
from narrowgauge.quant.recipe import FEW_ROWS
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import needs_op

# With this many experts for each slot, about a ninth of the reads are of weights that another slot read too.
_EXPERTS_PER_SLOT = 4


class Weights(NamedTuple):
    gate: Weight  # or all of gate_up
    up: Weight | None
    down: Weight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


def takes(x: Tensor, ids: Tensor, routing_weights: Tensor, own: Weights, options: Options) -> bool:
    if options.recipe != FEW_ROWS or options.backend == "reference":
        return False
    tensors = [
        each for weight in own if weight is not None for each in to_tensors(weight) if each is not None
    ]
    if needs_op("moe.experts", x, ids, routing_weights, *tensors):
        return False
    is_sparse = ids.shape[0] == 1 or _EXPERTS_PER_SLOT * ids.numel() <= own.down.shape[0]
    return is_sparse and ids.numel() > 0 and all(can_stream(each) for each in own[:3] if each is not None)


def run(x: Tensor, ids: Tensor, routing_weights: Tensor, own: Weights, options: Options) -> Tensor:
    check_ids(ids, own.down.shape[0])
    return _run(x, ids, routing_weights, own, options)


@planned
def _run(x: Tensor, ids: Tensor, routing_weights: Tensor, own: Weights, options: Options) -> Tensor:
    from narrowgauge.gemm.few_rows import gemm_by_slot

    ids, row_weights, passes = ids.contiguous(), routing_weights.contiguous(), kernels(options.backend)
    parts, (_, hidden, width) = [own.gate] if own.up is None else [own.gate, own.up], own.down.shape
    preact, act, y = (
        x.new_empty((ids.numel(), size), dtype=torch.bfloat16)
        for size in (len(parts) * own.gate.shape[1], width, hidden)
    )
    tokens = x.to(torch.bfloat16)
    bias = own.gate_up_bias
    biases = [None] * len(parts) if bias is None else bias.tensor_split(len(parts), dim=1)
    for part, columns, addend in zip(parts, preact.tensor_split(len(parts), dim=1), biases, strict=True):
        gemm_by_slot(tokens, part, ids, ids.shape[1], columns, Epilogue(addend))
    passes.activate([preact], row_weights, options.activation, as_bf16(act), "", None)
    gemm_by_slot(
        act, own.down, ids, 1, y, Epilogue(own.down_bias, None if own.down_bias is None else row_weights)
    )
    out = x.new_empty(x.shape)
    passes.sum_slots(y, ids.shape[1], out)
    return out
