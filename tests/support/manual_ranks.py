"""What each rank does to run one of the manual's distributed examples."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import narrowgauge as ng
from support.ranks import own_device


def run_script(group, *, example, results):
    """The ranks have met already, and share a device, so the script finds its process group there."""
    with (
        mock.patch.dict(os.environ, LOCAL_RANK="0"),
        mock.patch.object(dist, "init_process_group", autospec=True) as start,
        mock.patch.object(dist, "destroy_process_group", autospec=True) as end,
    ):
        names = example.run()
    assert (start.call_count, end.call_count) == (1, 1)
    return eval(results, names)


def run_fragment(group, given, *, example, results, leaves):
    for name in leaves:
        given[name].requires_grad_()
    return eval(results, example.run(torch=torch, dist=dist, ng=ng, group=group, **given))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.linear, self.moe = nn.Linear(32, 32), ng.moe.MoE(32, 16, 4, 2, recipe="bf16", **options)

    def forward(self, x):
        return self.moe(self.linear(x)).square().sum()


def gradients_beside_fsdp(group, state, x, *, example):
    model = Model(group=group, capacity=64)
    model.load_state_dict(state)
    example.run(dist=dist, group=group, device="cpu", model=model)
    model(x).backward()
    return [weight.grad.full_tensor() for weight in model.parameters()]


def gather_under_fsdp(group, *, example):
    """A linear layer's weight and bias as they are stored, and as its forward pass gets them."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Linear(128, 64).to(own_device())
    stored = copy.deepcopy([model.weight, model.bias])
    fully_shard(model, mesh=dist.DeviceMesh.from_group(group, own_device().type))
    example.run(model=model)
    model.unshard()
    return stored, [model.weight.clone(), model.bias.clone()]
