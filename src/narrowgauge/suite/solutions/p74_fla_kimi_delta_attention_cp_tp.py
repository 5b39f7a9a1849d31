"""Each rank takes a share of the heads through the whole sequence, if they can be shared evenly."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p74_fla_kimi_delta_attention_cp_tp import attend
from narrowgauge.suite.solutions._delta_rule import recur
from narrowgauge.suite.solutions._link import Kernels


def solution(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    cp_group: dist.ProcessGroup | None = None,
    tp_group: dist.ProcessGroup | None = None,
) -> Tensor:
    link, sequence = Kernels(cp_group), (q, k, v, g, beta)
    if len(a_log) % link.size:
        whole = attend(recur, [link.join(x, 1) for x in sequence], a_log, dt_bias)
        out = whole.chunk(link.size, 1)[link.rank]
    else:
        a_log, dt_bias = (each.chunk(link.size)[link.rank] for each in (a_log, dt_bias))
        out = link.swap(attend(recur, [link.swap(x, 2, 1) for x in sequence], a_log, dt_bias), 1, 2)
    return out if tp_group is None else Kernels(tp_group).sum(out)
