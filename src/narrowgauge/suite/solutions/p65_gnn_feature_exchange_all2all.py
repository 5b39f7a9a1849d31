import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems._tables import send_rotated
from narrowgauge.suite.solutions._link import Kernels


def solution(
    local_features: Tensor,
    seed_inverse_ids: Tensor,
    counts_sent: list[int],
    counts_received: list[int],
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    rows = local_features.index_select(0, seed_inverse_ids)
    return send_rotated(Kernels(group), rows, counts_received, counts_sent)
