"""The MLP's dispatch, GEMMs and combine as separate operations, so that Python can run between them.

That is for an activation that we do not know, and a norm of each expert's output.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.operand import as_bf16
from narrowgauge.gemm.api import multiply
from narrowgauge.gemm.weights import Weight
from narrowgauge.moe import passes
from narrowgauge.moe.activations import Activation, split
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.lora import Factors, add_adapter
from narrowgauge.moe.parallel import ops
from narrowgauge.moe.parallel.plan import DispatchPlan
from narrowgauge.quant.recipe import RECIPES
from narrowgauge.runtime.op import Gradients, operation


class Experts(NamedTuple):
    """This rank's."""

    gate_up: Sequence[Weight]  # one part or two
    down: Weight
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation | Callable[[Tensor], Tensor]
    norm: Callable[[Tensor, Tensor], Tensor] | None
    lora: Factors
    lora_scale: float


def run(
    x: Tensor, routing_weights: Tensor, plan: DispatchPlan, experts: Experts, recipe: str, exact: bool
) -> Tensor:
    wire = None if plan.where.group is None else RECIPES[recipe].wire
    rows, offs, expert_of_row, row_weights = ops.send(x, routing_weights, plan, wire)

    def project(rows: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        return multiply(rows, weight.mT, offs, recipe, bias, None, exact, in_layer=True)

    parts, activation, lora, scale = experts.gate_up, experts.activation, experts.lora, experts.lora_scale
    biases = (
        [None] * len(parts)
        if experts.gate_up_bias is None
        else experts.gate_up_bias.tensor_split(len(parts), 1)
    )
    preact = [project(rows, part, bias) for part, bias in zip(parts, biases, strict=True)]
    if lora.gate_up_b is not None:
        pairs = zip(preact, lora.gate_up_b.tensor_split(len(parts), 1), strict=True)
        preact = [add_adapter(base, rows, offs, lora.gate_up_a, b, scale) for base, b in pairs]

    # Weighted first, the wider output need not be saved for backward.
    weighs_first = experts.norm is None and experts.down_bias is None
    is_unused = (expert_of_row < 0)[:, None]
    if isinstance(activation, Activation):
        weights = row_weights if weighs_first else torch.ones_like(row_weights)
        inputs = _Inputs(preact[0], preact[1] if len(preact) == 2 else None, weights)
        act = _activate(inputs, _Options(activation, plan.where.backend))
    else:
        # Unused rows are zeros, of which a function may make NaN. A weight of zero would not cancel that.
        act = activation((preact[0] if len(preact) == 1 else torch.cat(preact, 1)).masked_fill(is_unused, 1))
        _check_result("activation", act, (rows.shape[0], experts.down.shape[2]))
        act = (act * row_weights[:, None] if weighs_first else act).to(rows.dtype)

    y = add_adapter(project(act, experts.down, experts.down_bias), act, offs, lora.down_a, lora.down_b, scale)
    if experts.norm is not None:
        y = experts.norm(y.masked_fill(is_unused, 1), expert_of_row.clamp(min=0).long())
        _check_result("post_expert_norm", y, rows.shape)
    return ops.combine(y.to(rows.dtype), plan, expert_of_row, wire, None if weighs_first else row_weights)


def _check_result(name: str, result: object, shape: Sequence[int]) -> None:
    if not isinstance(result, Tensor) or result.shape != shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must return a tensor of shape {tuple(shape)}; got {got}")


class _Inputs(NamedTuple):
    preact: Tensor  # or only the gate, if `up` is given
    up: Tensor | None
    row_weights: Tensor


class _Options(NamedTuple):
    activation: Activation
    backend: str


class _Nothing(NamedTuple):
    pass


@operation("activation")
def _activate(inputs: _Inputs, options: _Options) -> tuple[Tensor, _Nothing]:
    preact = _parts(inputs)
    act = preact[0].new_empty(split(options.activation, preact)[0].shape)
    kernels(options.backend).activate(preact, inputs.row_weights, options.activation, as_bf16(act), "", None)
    return act, _Nothing()


@_activate.derivative
def _activate_backward(
    grad: Tensor, inputs: _Inputs, _: _Nothing, grads: Gradients, options: _Options
) -> None:
    preact, terms, own = _parts(inputs), passes.empty_weight_terms(grad), kernels(options.backend)
    dpreact = [
        x.new_empty(x.shape) if out is None else out
        for x, out in zip(preact, (grads.preact, grads.up), strict=False)
    ]
    own.activate_backward(
        grad.contiguous(),
        preact,
        inputs.row_weights.contiguous(),
        options.activation,
        dpreact,
        None,
        terms,
        None,
    )
    if grads.row_weights is not None:
        own.add_terms(terms, grads.row_weights)


def _parts(inputs: _Inputs) -> list[Tensor]:
    return [part.contiguous() for part in (inputs.preact, inputs.up) if part is not None]
