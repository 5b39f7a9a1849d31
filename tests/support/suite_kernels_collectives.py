"""Launches, on CPU tensors, of the kernels that the collective problems brought with them."""

import torch

import narrowgauge as ng
from narrowgauge.comm.control import member_of


def launch_all(group):
    from narrowgauge.suite.solutions import _fp8_exchange, _rope_gather, _sharded_norm

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    transport, flat = member_of(group).kernels(torch.device("cpu"), "triton"), empty(3 * 2**20)
    _rope_gather.rotate_and_gather(transport, empty(2, 64, 8, 128), empty(2, 64, 128), empty(2, 64, 128))
    _sharded_norm.normalize(transport, empty(512, 2048), empty(2048), 1e-5)
    for reduces in (False, True):
        _fp8_exchange.exchange(transport, flat, empty(16), reduces=reduces)
    ng.fused.reduce_scatter_rms_norm(empty(384, 4096), empty(4096), op="avg", group=group)
    ng.optim.adam_all_gather(flat, flat, flat, flat, step=3, group=group)
    wide, one = torch.empty(flat.shape), torch.ones(())
    ng.optim.adam_all_gather(wide, flat, wide, wide, step=one, lr=one, dtype=torch.bfloat16, group=group)
