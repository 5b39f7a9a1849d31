import torch.distributed as dist
from torch import Tensor

from narrowgauge import vocab


def solution(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: dist.ProcessGroup | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    chunk_size: int = 1,
) -> Tensor:
    """No row is ever copied, so chunks would save no memory."""
    return vocab.log_probs(vocab_parallel_logits, target, top_k=top_k, top_p=top_p, group=tp_group)
