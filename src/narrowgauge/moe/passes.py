"""The passes around the GEMMs as differentiable operations, for layers that are composed of `grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.moe.kernels import empty_activations, kernels
from narrowgauge.moe.routing import Routing


def dispatch(tokens: Tensor, routing: Routing) -> Tensor:
    """(T, H) -> (T * k, H), sorted by expert."""
    return _dispatch(tokens, routing.token_of_row, routing.row_of_slot, choose_backend(tokens.device))


def combine(rows: Tensor, routing: Routing) -> Tensor:
    """(T * k, H) -> (T, H): the sum of each token's rows."""
    return _combine(rows, routing.token_of_row, routing.row_of_slot, choose_backend(rows.device))


def weighted_swiglu(hidden: list[Tensor], row_weights: Tensor) -> Tensor:
    """`hidden` is one matrix with the gate first, or a (gate, up) pair."""
    return _swiglu(hidden, row_weights, choose_backend(hidden[0].device))


@torch.library.custom_op("narrowgauge::dispatch", mutates_args=())
def _dispatch(tokens: Tensor, token_of_row: Tensor, row_of_slot: Tensor, backend: str) -> Tensor:
    rows = tokens.new_empty((len(token_of_row), tokens.shape[1]))
    kernels(backend).gather_rows(tokens, token_of_row, rows)
    return rows


@torch.library.custom_op("narrowgauge::combine", mutates_args=())
def _combine(rows: Tensor, token_of_row: Tensor, row_of_slot: Tensor, backend: str) -> Tensor:
    tokens = rows.new_empty((len(row_of_slot), rows.shape[1]))
    kernels(backend).sum_rows([rows.contiguous()], row_of_slot, tokens)
    return tokens


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.backend = inputs[3]


_dispatch.register_fake(lambda x, token_of_row, *_: x.new_empty((token_of_row.shape[0], x.shape[1])))
_combine.register_fake(lambda x, _, row_of_slot, __: x.new_empty((row_of_slot.shape[0], x.shape[1])))
# Each is the other's derivative, so no gradient is scattered.
_dispatch.register_autograd(
    lambda ctx, grad: (_combine(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    setup_context=_save_indices,
)
_combine.register_autograd(
    lambda ctx, grad: (_dispatch(grad, *ctx.saved_tensors, ctx.backend), None, None, None),
    setup_context=_save_indices,
)


@torch.library.custom_op("narrowgauge::weighted_swiglu", mutates_args=())
def _swiglu(hidden: list[Tensor], row_weights: Tensor, backend: str) -> Tensor:
    out = empty_activations(hidden)
    kernels(backend).swiglu(hidden, row_weights, out)
    return out


@torch.library.custom_op("narrowgauge::weighted_swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, hidden: list[Tensor], row_weights: Tensor, backend: str) -> list[Tensor]:
    grad_hidden = [torch.empty_like(part) for part in hidden]
    grad_weights = kernels(backend).swiglu_backward(grad.contiguous(), hidden, row_weights, grad_hidden, None)
    return [*grad_hidden, grad_weights]


def _save_hidden(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    hidden, row_weights, ctx.backend = inputs
    ctx.save_for_backward(*hidden, row_weights)


def _differentiate_swiglu(ctx: Any, grad: Tensor) -> tuple[list[Tensor], Tensor, None]:
    *hidden, row_weights = ctx.saved_tensors
    *grad_hidden, grad_weights = _swiglu_backward(grad, hidden, row_weights, ctx.backend)
    return grad_hidden, grad_weights, None


_swiglu.register_fake(lambda hidden, *_: empty_activations(hidden))
_swiglu_backward.register_fake(lambda _, hidden, weights, __: [*map(torch.empty_like, (*hidden, weights))])
_swiglu.register_autograd(_differentiate_swiglu, setup_context=_save_hidden)
