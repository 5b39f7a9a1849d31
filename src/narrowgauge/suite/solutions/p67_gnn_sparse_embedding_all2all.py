import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p67_gnn_sparse_embedding_all2all import deliver
from narrowgauge.suite.solutions._link import Kernels


def solution(
    idx: Tensor, value: Tensor, num_nodes: int, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    link = Kernels(group)
    return (idx, value) if link.size == 1 else deliver(link, idx, value)
