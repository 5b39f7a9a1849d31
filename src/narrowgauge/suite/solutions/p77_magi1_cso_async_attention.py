import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p77_magi1_cso_async_attention import attend_in_ranges
from narrowgauge.suite.solutions._link import Kernels


def solution(
    query: Tensor,
    key_value: Tensor,
    k_ranges: Tensor,
    cp_shuffle_num: int,
    clip_token_nums: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return attend_in_ranges(Kernels(group), query, key_value, k_ranges, cp_shuffle_num, clip_token_nums)
