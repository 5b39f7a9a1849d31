import torch.distributed as dist
from torch import Tensor

from narrowgauge import vocab


def solution(vocab_parallel_logits: Tensor, target: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    return vocab.cross_entropy(vocab_parallel_logits, target, group=group).to(vocab_parallel_logits.dtype)
