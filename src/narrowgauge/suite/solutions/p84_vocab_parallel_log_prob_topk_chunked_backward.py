import torch.distributed as dist
from torch import Tensor

from narrowgauge.vocab.ops import float32_gradient


def solution(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    grad_output: Tensor,
    tp_group: dist.ProcessGroup | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    chunk_size: int = 1,
) -> Tensor:
    """The two halves of `ng.vocab.log_probs`. Neither copies a row, so chunks would save no memory."""
    return float32_gradient(vocab_parallel_logits, target, grad_output, top_k or 0, float(top_p), tp_group)
