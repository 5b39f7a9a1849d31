"""The bytes and their scales cross the link, and are decoded on arrival."""

from torch import Tensor

from narrowgauge.suite.problems._fp8_blocks import decode_blocks
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(local_y: Tensor, local_s: Tensor, block_size: int = 128) -> Tensor:
    if local_s.numel() * block_size != local_y.numel():
        raise ValueError(
            f"local_s must have a scale for each {block_size} of local_y's {local_y.numel()} elements; "
            f"got {local_s.numel()}"
        )
    link = Kernels()
    local_y, local_s = link.swap(local_y, 0, 0), link.swap(local_s, 0, 0)
    if not has_kernels(local_y):
        return decode_blocks(local_y, local_s, block_size)
    from narrowgauge.suite.solutions._block_decoding import decode_in_one_pass

    return decode_in_one_pass(local_y, local_s, block_size)
