"""Each hand-over is an exchange of the whole pipeline, in which only one rank has rows to send."""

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
    cp_group: dist.ProcessGroup | None = None,
    pp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    stage, stages = (0, 1) if pp_group is None else (pp_group.rank(), pp_group.size())

    def hand_over(x: Tensor, source: int) -> Tensor:
        leaving = [len(x) * (stage == source == peer - 1) for peer in range(stages)]
        arriving = [len(x) * (peer == source == stage - 1) for peer in range(stages)]
        arrived = Kernels(pp_group).send(x, leaving, arriving)
        return arrived if len(arrived) else x

    x = hidden_states
    for source in range(stage):
        x = hand_over(x, source)
    out = FlashRing(Kernels(cp_group), softmax_scale, causal).layer(x, w_qkv, w_o, num_heads)
    for source in range(stage, stages - 1):
        hand_over(out, source)
    return out
