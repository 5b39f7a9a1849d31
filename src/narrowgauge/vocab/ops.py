"""The log-probability and its gradient as custom ops."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.ops import Where, define, locate
from narrowgauge.core.backend import choose_backend
from narrowgauge.runtime.tracing import differentiate_first_result, needs_op
from narrowgauge.vocab import filtering
from narrowgauge.vocab.passes import Softmax, passes


def log_probs(logits: Tensor, target: Tensor, top_k: int, top_p: float, group: ProcessGroup | None) -> Tensor:
    log_prob, _ = _run(logits, target, top_k, top_p, group)
    return log_prob.view(target.shape)


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, group: ProcessGroup | None) -> Tensor:
    log_prob, softmax = _run(logits, target, 0, 1.0, group)
    # Where ranks disagree, even an ignored token is NaN.
    is_agreed = softmax[Softmax._fields.index("threshold")].view(target.shape) == -math.inf
    return log_prob.view(target.shape).neg().masked_fill((target.long() == ignore_index) & is_agreed, 0)


def float32_gradient(
    logits: Tensor, target: Tensor, grad: Tensor, top_k: int, top_p: float, group: ProcessGroup | None
) -> Tensor:
    """The gradient of `log_probs`, before autograd would round it to the dtype of the logits."""
    rows, target, where = _as_rows(logits), target.flatten(), _locate(group, logits)
    _, softmax = _forward(rows, target, top_k, top_p, *where)
    return _backward(rows, target, softmax, grad.flatten(), torch.float32, *where).view(logits.shape)


def _run(
    logits: Tensor, target: Tensor, top_k: int, top_p: float, group: ProcessGroup | None
) -> list[Tensor]:
    run = _forward_op if needs_op("log_probs", logits, target) else _forward
    return run(_as_rows(logits), target.flatten(), top_k, top_p, *_locate(group, logits))


def _as_rows(logits: Tensor) -> Tensor:
    """(B, S, width). Two dimensions count the rows, so that the usual `logits[:, :-1]` needs no copy."""
    if logits.dim() > 2:
        return logits.flatten(0, -3)
    return logits.reshape(math.prod(logits.shape[:-1]), 1, logits.shape[-1])


def _locate(group: ProcessGroup | None, logits: Tensor) -> Where:
    if group is None and not dist.is_initialized():
        return Where("", 1, choose_backend(logits.device))
    return locate(group, logits)


def _forward(
    logits: Tensor, target: Tensor, top_k: int, top_p: float, group: str, ranks: int, backend: str
) -> list[Tensor]:
    if target.numel() == 0:
        return _empty_results(logits, target)
    where = Where(group, ranks, backend)
    return list(filtering.log_probs(logits, target.contiguous(), top_k, top_p, where))


def _empty_results(logits: Tensor, target: Tensor, *_: object) -> list[Tensor]:
    shapes = target.shape, (len(Softmax._fields), target.shape[0])
    return [logits.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _backward(
    logits: Tensor,
    target: Tensor,
    softmax: Tensor,
    grad: Tensor,
    dtype: torch.dtype,
    group: str,
    ranks: int,
    backend: str,
) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=dtype)
    first = filtering.first_column(logits, Where(group, ranks, backend))
    softmax = softmax.contiguous()
    passes(backend).backward(logits, target.contiguous(), first, softmax, grad.contiguous(), out)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.where = inputs[4:]
    ctx.save_for_backward(*inputs[:2], output[1])


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    logits, target, softmax = ctx.saved_tensors
    run = _backward_op if needs_op("log_probs", logits, grad) else _backward
    return run(logits, target, softmax, grad, logits.dtype, *ctx.where), *[None] * 6


_forward_op = define("log_probs", _forward)
_forward_op.register_fake(_empty_results)
differentiate_first_result(_forward_op, _save, _differentiate)
_backward_op = torch.library.custom_op("narrowgauge::log_probs_backward", _backward, mutates_args=())
_backward_op.register_fake(
    lambda logits, target, softmax, grad, dtype, *_: logits.new_empty(logits.shape, dtype=dtype)
)
