"""One launch, on CPU tensors, of each kernel that the suite's solutions use and nothing else does."""

from unittest import mock

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.comm.control import member_of
from narrowgauge.vocab.ops import float32_gradient

CPU = torch.device("cpu")


def launch_all(group):
    _launch_exchanges(group)
    _launch_vocabulary(group)
    _launch_local_passes(group.size())


def _empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def _launch_exchanges(group):
    from narrowgauge.suite.solutions import _fp8_exchange, _rope_gather, _sharded_norm

    transport, flat = member_of(group).kernels(CPU, "triton"), _empty(2**16)
    _rope_gather.rotate_and_gather(transport, _empty(2, 64, 8, 128), _empty(2, 64, 128), _empty(2, 64, 128))
    _sharded_norm.normalize(transport, _empty(512, 2048), _empty(2048), 1e-5)
    _fp8_exchange.exchange(transport, flat, _empty(16), reduces=True)
    ng.optim.adam_all_gather(flat, flat, flat, flat, step=3, group=group)


def _launch_vocabulary(group):
    logits, target = _empty(2, 2, 128256 // group.size()), torch.zeros(2, 2, dtype=torch.int64)
    ng.vocab.log_probs(logits, target, top_k=2000, top_p=0.95, group=group)
    float32_gradient(logits, target, torch.ones(2, 2), 10, 0.95, group)


def _launch_local_passes(ranks):
    from narrowgauge.suite.solutions import (
        _block_decoding,
        _expert_loads,
        _expert_rows,
        _recurrences,
        _reductions,
    )

    _block_decoding.decode_in_one_pass(_empty(64, 7168).to(torch.float8_e4m3fn), torch.empty(64, 56), 128)
    _expert_loads.sum_loads(_empty(1024, 128), 8, torch.ones(4, 128, dtype=torch.int64))
    _reductions.sum_columns(_empty(512, 4096), _empty(512, 4096))
    _reductions.log_probs(_empty(2, 128256), torch.zeros(2, dtype=torch.int64), torch.empty(2))
    _reductions.pair_losses(_empty(256, 1152), _empty(256, 1152), 0, 10, -3)
    _recurrences.convolve(_empty(1, 16, 8192), _empty(1, 16, 2, 6), _empty(16, 1, 7))
    keys = torch.empty(1, 16, 32, 128)
    _recurrences.delta_rule(keys, keys, keys.bfloat16(), keys, keys[..., 0])
    # One decay for a whole state, and a lone head, which Triton makes a constant.
    keys = torch.empty(1, 10, 1, 12)
    _recurrences.delta_rule(keys, keys, keys.bfloat16(), keys[..., :1], keys[..., 0])
    _expert_rows.assign_rows(_empty(1024, ranks), 2, 224)
    with mock.patch.multiple(dist, get_world_size=lambda _: 1, get_rank=lambda _: 0):
        for problem in map(ng.suite.problem, (63, 78)):
            problem.solution(*problem.inputs(ng.suite.Draw(0, 1, "tiny", CPU, 0)))
