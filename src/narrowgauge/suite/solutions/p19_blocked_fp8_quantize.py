import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.core.formats import BLOCK
from narrowgauge.quant import quantize
from narrowgauge.suite.problems._fp8_blocks import encode_blocks


def solution(local_tensor: Tensor, block_size: int = 128) -> tuple[Tensor, Tensor]:
    if block_size == BLOCK:
        cast = quantize(local_tensor, "fp8_1x128", rule="divide")
        codes, scales = cast.data, cast.scale
    else:
        codes, scales = encode_blocks(local_tensor, block_size)
    if dist.get_world_size() == 1:
        return codes, scales
    return comm.all_gather(codes), comm.all_gather(scales)
