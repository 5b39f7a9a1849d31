from torch import Tensor

from narrowgauge.core.formats import BLOCK
from narrowgauge.quant import quantize
from narrowgauge.suite.problems._fp8_blocks import encode_blocks
from narrowgauge.suite.solutions._link import Kernels


def solution(local_tensor: Tensor, block_size: int = 128) -> tuple[Tensor, Tensor]:
    if block_size == BLOCK:
        cast = quantize(local_tensor, "fp8_1x128", rule="divide")
        codes, scales = cast.data, cast.scale
    else:
        codes, scales = encode_blocks(local_tensor, block_size)
    link = Kernels()
    return link.join(codes), link.join(scales)
