"""`ng.optim.adam_all_gather`: its checks, its custom op and its reference."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm import ops
from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import (
    FLOAT_DTYPES,
    check_device,
    check_dtype,
    check_integer,
    check_number,
    check_tensor,
)
from narrowgauge.optim.adamw import Hyperparameters, check_betas
from narrowgauge.runtime.tracing import is_traced

_GATHER = Call(gather_dim=0, part_of="adam_all_gather")
_SCALAR_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


def adam_all_gather(
    shard: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: int | Tensor,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    dtype: torch.dtype | None = None,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Take an AdamW step on this rank's shard, in float32, and share the result.

    Returns all ranks' new shards, concatenated along dimension 0, and then the new `shard`, `exp_avg` and
    `exp_avg_sq`. The inputs are left unchanged, and the results carry no gradient.

    Args:
        shard, grad, exp_avg, exp_avg_sq: Of one shape, on all ranks. Each is bfloat16, float16 or float32.
        step: The number of this step, from 1. It and `lr` may be tensors of one element on the shard's
            device, which a CUDA graph reads anew at each replay.
        weight_decay: Decoupled: the shard is first multiplied by `1 - lr * weight_decay`.
        dtype: Of the gathered result, and so of what crosses the link; by default, the shard's.
    """
    _check_state(shard=shard, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    if not isinstance(step, Tensor):
        check_integer("step", step, 1)
    if not isinstance(lr, Tensor):
        check_number("lr", lr, 0)
    check_betas(betas)
    check_number("eps", eps, 0)
    check_number("weight_decay", weight_decay, 0)
    dtype = shard.dtype if dtype is None else dtype
    check_dtype("dtype", dtype)
    state = [tensor.detach() for tensor in (shard, grad, exp_avg, exp_avg_sq)]
    tensors = [_on_device("step", step, shard.device), _on_device("lr", lr, shard.device)]
    numbers = (0 if isinstance(step, Tensor) else step, 0.0 if isinstance(lr, Tensor) else float(lr))
    others = [*map(float, betas), float(eps), float(weight_decay)]
    run: Any = _op if is_traced(*state, *tensors) else _adam_all_gather
    return run(*state, *tensors, *numbers, others, dtype, *ops.locate(group, shard))


def _check_state(**tensors: Tensor) -> None:
    shard = tensors["shard"]
    for name, tensor in tensors.items():
        check_tensor(name, tensor, FLOAT_DTYPES)
        if is_dtensor(tensor):
            raise TypeError(f"{name} must be a plain tensor; got a DTensor, so pass its to_local()")
        check_device(name, tensor, shard.device)
        if tensor.shape != shard.shape:
            raise ValueError(
                f"{name} must have the shard's shape, {tuple(shard.shape)}; got {tuple(tensor.shape)}"
            )
    if shard.dim() == 0:
        raise ValueError("shard must have a dimension to join along; got a tensor without any")


def _on_device(name: str, value: float | Tensor, device: torch.device) -> Tensor | None:
    if not isinstance(value, Tensor):
        return None
    check_tensor(name, value, _SCALAR_DTYPES)
    check_device(name, value, device)
    if value.numel() != 1:
        raise ValueError(f"{name} must have one element; got shape {tuple(value.shape)}")
    return value.detach().reshape(())


def _adam_all_gather(
    shard: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step_tensor: Tensor | None,
    lr_tensor: Tensor | None,
    step: int,
    lr: float,
    others: list[float],
    dtype: torch.dtype,
    group: str,
    ranks: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A schema has no type for a tensor or a number, so each comes both ways, and a tensor counts first."""
    hyperparameters = Hyperparameters(
        step if step_tensor is None else step_tensor, lr if lr_tensor is None else lr_tensor, *others
    )
    member, state = find_member(group), (shard, grad, exp_avg, exp_avg_sq)
    if (transport := member.kernels(shard.device, backend)) is not None:
        from narrowgauge.optim.adam import portable

        results = _empty_results(*state, dtype, group, ranks, backend)
        portable.adam_all_gather(transport, state, hyperparameters, results)
        return results
    shard, exp_avg, exp_avg_sq = _step(*state, hyperparameters)
    return member.transport(shard.device, backend).dense(shard.to(dtype), _GATHER), shard, exp_avg, exp_avg_sq


def _step(
    shard: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, hyperparameters: Hyperparameters
) -> list[Tensor]:
    step, lr, beta1, beta2, eps, weight_decay = hyperparameters
    # In float32, 1 - 0.999**step would keep only four digits.
    step, lr = (value.double() if isinstance(value, Tensor) else value for value in (step, lr))
    grad = grad.float()
    first = beta1 * exp_avg.float() + (1 - beta1) * grad
    second = beta2 * exp_avg_sq.float() + (1 - beta2) * grad * grad
    update = lr / (1 - beta1**step) * first / ((second / (1 - beta2**step)).sqrt() + eps)
    new = shard.float() * (1 - lr * weight_decay) - update
    pairs = (new, shard), (first, exp_avg), (second, exp_avg_sq)
    return [value.to(old.dtype).contiguous() for value, old in pairs]


def _empty_results(
    shard: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype, _, ranks, _ = others[-4:]
    gathered = shard.new_empty(_GATHER.result_shape(shard.shape, ranks), dtype=dtype)
    shape = shard.shape
    return gathered, shard.new_empty(shape), exp_avg.new_empty(shape), exp_avg_sq.new_empty(shape)


_op = ops.define("adam_all_gather", _adam_all_gather)
_op.register_fake(_empty_results)
