import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._ring import FlashRing


def solution(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return FlashRing(Kernels(group), softmax_scale, causal).forward(q, k, v)[0]
