import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p70_torchrec_kjt_all2all import distribute
from narrowgauge.suite.solutions._link import Kernels


def solution(
    lengths: Tensor,
    values: Tensor,
    key_splits: list[int],
    batch_size: int,
    pg: dist.ProcessGroup | None = None,
    weights: Tensor | None = None,
    stride_per_key: list[int] | None = None,
    stagger: int = 1,
) -> dict[str, Tensor]:
    entries = {"values": values} | ({} if weights is None else {"weights": weights})
    return distribute(Kernels(pg), lengths, entries, key_splits, batch_size, stride_per_key, stagger)
