"""torch's flash attention with each row's log-sum-exp, which its public function neither returns nor takes.

Tensors are (batch, tokens, heads, width), and the log-sum-exp is (batch, heads, tokens) in float32.
"""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.runtime.compat.lookup import required

_NAME, _COST = (
    "torch:ops.aten._scaled_dot_product_flash_attention",
    "the suite has no solutions for ring attention",
)
_on_gpu, _on_cpu, _backward_on_gpu, _backward_on_cpu = (
    required(_NAME + suffix, cost=_COST) for suffix in ("", "_for_cpu", "_backward", "_for_cpu_backward")
)


def takes(q: Tensor) -> bool:
    return q.numel() > 0 and (q.is_cpu or (q.itemsize == 2 and q.shape[3] % 8 == 0 and q.shape[3] <= 256))


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse, *_ = (_on_cpu if q.is_cpu else _on_gpu)()(*_by_head(q, k, v), 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, causal: bool
) -> list[Tensor]:
    operands = (*_by_head(dout, q, k, v, out), lse.contiguous())
    if q.is_cpu:
        return _by_head(*_backward_on_cpu()(*operands, 0.0, causal, scale=scale))
    # The lengths of packed sequences, and dropout's state, are not read.
    lengths: tuple[Any, ...] = (None, None, q.shape[1], k.shape[1])
    state = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
    return _by_head(*_backward_on_gpu()(*operands, *lengths, 0.0, causal, *state, scale=scale))


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]
