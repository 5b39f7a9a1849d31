import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p39_ulysses_attention_e2e import layer
from narrowgauge.suite.solutions._link import Kernels


def solution(
    hidden_states: Tensor,
    w_qkv: Tensor,
    w_o: Tensor,
    group: dist.ProcessGroup | None = None,
    num_heads: int = 8,
    causal: bool = False,
) -> Tensor:
    return layer(Kernels(group), hidden_states, w_qkv, w_o, num_heads, causal)
