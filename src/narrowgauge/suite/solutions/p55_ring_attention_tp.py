import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._ring import FlashRing


def solution(
    hidden_states: Tensor,
    w_qkv: Tensor,
    w_o: Tensor,
    num_heads: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    tp_group: dist.ProcessGroup | None = None,
    cp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    tensor, ring = Kernels(tp_group), FlashRing(Kernels(cp_group), softmax_scale, causal)
    return tensor.sum(ring.layer(hidden_states, w_qkv, w_o, num_heads // tensor.size))
