import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.comm.wire import WIRES
from narrowgauge.suite.problems.p44_quantized_grad_allreduce import as_blocks, pack, shaped_like, unpack


def solution(flat_grad: Tensor, block_size: int) -> Tensor:
    if block_size == WIRES["int8"].length:
        # The same two phases in one kernel, except that it resolves blocks below 1e-8 more finely.
        return comm.all_reduce(flat_grad, op="avg", wire="int8")
    received = comm.all_to_all(pack(as_blocks(flat_grad, block_size)))
    mean = unpack(received).unflatten(0, (dist.get_world_size(), -1)).mean(0)
    return shaped_like(unpack(comm.all_gather(pack(mean))), flat_grad)
