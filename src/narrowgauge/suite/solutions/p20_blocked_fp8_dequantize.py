"""The bytes and their scales cross the link, and are decoded on arrival."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.core.backend import choose_backend
from narrowgauge.suite.problems._fp8_blocks import decode_blocks


def solution(local_y: Tensor, local_s: Tensor, block_size: int = 128) -> Tensor:
    if local_s.numel() * block_size != local_y.numel():
        raise ValueError(
            f"local_s must have a scale for each {block_size} of local_y's {local_y.numel()} elements; "
            f"got {local_s.numel()}"
        )
    if dist.get_world_size() > 1:
        local_y, local_s = comm.all_to_all(local_y), comm.all_to_all(local_s)
    if choose_backend(local_y.device) == "reference":
        return decode_blocks(local_y, local_s, block_size)
    from narrowgauge.suite.solutions._block_decoding import decode_in_one_pass

    return decode_in_one_pass(local_y, local_s, block_size)
