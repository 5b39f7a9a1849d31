import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._ring import FlashRing


def solution(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    cp_group: dist.ProcessGroup | None = None,
    dp_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, ...]:
    gradients = FlashRing(Kernels(cp_group), softmax_scale, causal).backward(dout, q, k, v, out, softmax_lse)
    if dp_group is None or dp_group.size() == 1:
        return tuple(gradients)
    return comm.all_reduce(torch.stack(gradients), op="avg", group=dp_group).unbind()
