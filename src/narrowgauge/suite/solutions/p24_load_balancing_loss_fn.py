"""One kernel does the softmax, the choice and both sums, so nothing of the logits' size is widened."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm, moe
from narrowgauge.suite.solutions._transport import has_kernels


@torch.no_grad()
def solution(
    gate_logits: Tensor | Sequence[Tensor],
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Tensor:
    layers = [gate_logits] if isinstance(gate_logits, Tensor) else list(gate_logits)
    if not has_kernels(layers[0]):
        loss = moe.load_balancing_loss(layers, top_k, attention_mask)
    else:
        from narrowgauge.suite.solutions._expert_loads import sum_loads

        # A launch for each layer would take the host longer than this copy takes the GPU.
        logits = torch.cat(layers) if len(layers) > 1 else layers[0]
        chosen, probabilities = sum_loads(logits, top_k, attention_mask)
        loss = num_experts * top_k**2 * (chosen * probabilities).sum() / chosen.sum().square()
    return loss if dist.get_world_size() == 1 else comm.all_reduce(loss, op="avg")
