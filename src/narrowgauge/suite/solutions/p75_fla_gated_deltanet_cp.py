import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p75_fla_gated_deltanet_cp import attend
from narrowgauge.suite.solutions._delta_rule import recur
from narrowgauge.suite.solutions._link import Kernels


def solution(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return attend(Kernels(group), recur, (q, k, v, gate, beta), a_log, dt_bias)
