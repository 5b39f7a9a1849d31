from torch import Tensor

from narrowgauge import fused


def solution(rs_input_1d: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return fused.reduce_scatter_rms_norm(rs_input_1d.view(-1, len(gamma)), gamma, eps=eps, op="avg")[0]
