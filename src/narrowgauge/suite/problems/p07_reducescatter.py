"""Each of W ranks holds a bfloat16 tensor of shape (W * M, N).

Rank r returns rows r * M to (r + 1) * M - 1 of their sum: (M, N), in the same dtype.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(tensor: Tensor) -> Tensor:
    out = tensor.new_empty(len(tensor) // dist.get_world_size(), *tensor.shape[1:])
    dist.reduce_scatter_tensor(out, tensor)
    return out


def inputs(draw: Draw) -> tuple[Tensor]:
    rows, columns = draw.pick(tiny=(264, 40), realistic=(1024, 4096))
    return (draw.normal(draw.ranks * rows, columns),)
