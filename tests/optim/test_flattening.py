"""`param_groups` under data parallelism, which may flatten matrices.

Apart from test_wrappers.py, so that the ranks need not import transformers.
"""

import collections
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard

import narrowgauge as ng
from narrowgauge.optim import Muon, param_groups
from support.ranks import own_device, worlds


def outline(model):
    return [group | {"params": [x.shape for _, x in group["params"]]} for group in param_groups(model)]


def keep_shapes(group):
    def build():
        layers = {"gate_up_proj": nn.Linear(8, 6), "down": nn.Linear(6, 8), "head": nn.Linear(8, 4)}
        return nn.Sequential(collections.OrderedDict(layers))

    return [
        outline(build()),
        outline(nn.parallel.DistributedDataParallel(build(), process_group=group)),
        outline(fully_shard(build(), mesh=DeviceMesh.from_group(group, "cpu"))),
        outline(fsdp1(build(), group, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD)),
    ]


def fsdp1(model, group, **keywords):
    # It warns that NO_SHARD is deprecated, and that the model starts on the CPU.
    with warnings.catch_warnings(action="ignore"):
        return FullyShardedDataParallel(model, group, device_id=own_device(), **keywords)


@worlds(distributed=(2,))
def test_wrappers_that_keep_shapes_leave_the_groups_alone(world):
    for plain, *wrapped in world.run(keep_shapes, [()] * 2):
        assert wrapped == [plain] * 3


def flatten(group):
    for build in (lambda: nn.Linear(8, 8), lambda: ng.moe.MoE(8, 4, 2, 1)):
        for use_orig_params in (True, False):
            wrapped = fsdp1(build(), group, use_orig_params=use_orig_params)
            for model in (wrapped, wrapped.module):
                with pytest.raises(
                    ValueError, match=r"own shapes; got \S+ flattened to \(\d+,\).*fully_shard"
                ):
                    param_groups(model)
            with pytest.raises(ValueError, match=r"Muon needs matrices.*fully_shard"):
                Muon(wrapped.parameters())
    # Accelerate wraps the model after the optimizer is made.
    model = nn.Linear(8, 8)
    optimizer = Muon(param_groups(model))
    fsdp1(model, group, use_orig_params=True)
    with pytest.raises(RuntimeError, match=r"one has become \(\d+,\).*fully_shard"):
        optimizer.step()


@worlds(distributed=(2,))
def test_fsdp1_is_refused_on_all_ranks_where_it_flattens(world):
    world.run(flatten, [()] * 2)


def test_any_flattened_matrix_is_refused_unless_it_is_frozen():
    model = nn.Linear(4, 4)
    model.weight.data = torch.empty(0)
    with pytest.raises(ValueError, match=r"got weight flattened to \(0,\)"):
        param_groups(model)
    model.weight.requires_grad_(False)
    assert param_groups(model) == [
        {"params": [("bias", model.bias)], "algorithm": "adamw", "weight_decay": 0}
    ]
