"""The module among DTensors, FSDP2, DDP and Inductor."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import narrowgauge as ng
from narrowgauge.comm.distributed import Distributed
from support.compare import assert_near
from support.ranks import worlds

OPTIONS = {"recipe": "bf16", "shared_intermediate": 16, "lora_rank": 2, "share_lora": True}
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="its models and meshes are on the CPU")


def build(**options):
    return nn.Sequential(nn.Linear(32, 32), ng.moe.MoE(32, 16, 4, 2, **OPTIONS, **options))


def clip_beside_fsdp(group, state, x):
    mesh, model = dist.DeviceMesh.from_group(group, "cpu"), build(group=group, capacity=64)
    model[1].down.requires_grad_(False)
    model[1].distribute(mesh)
    model.load_state_dict(state)
    fully_shard(model, mesh=mesh, ignored_params=set(model[1].parameters()))
    model.set_gradient_divide_factor(1)
    model.set_force_sum_reduction_for_comms(True)
    model(x).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()
    gradients = {name: w.grad.full_tensor() for name, w in model.named_parameters() if w.requires_grad}
    return norm, gradients, {name: weight.full_tensor() for name, weight in model.state_dict().items()}


@on_the_cpu
@worlds(distributed=(2,))
def test_a_distributed_layer_has_one_ranks_state_gradients_and_norm(world):
    torch.manual_seed(0)
    whole, x = build(), torch.randn(20, 32)
    state = copy.deepcopy(whole.state_dict())
    whole[1].down.requires_grad_(False)
    whole(x).square().sum().backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 1)
    for their_norm, gradients, saved in world.run(clip_beside_fsdp, [(state, own) for own in x.chunk(2)]):
        assert_near(their_norm, norm, 0.005)
        assert "1.down" not in gradients
        for name, gradient in gradients.items():
            assert_near(gradient, whole.get_parameter(name).grad, 0.01)
        torch.testing.assert_close(saved, dict(state), rtol=0, atol=0)


def compile_distributed(group, x):
    layer = ng.moe.MoE(32, 16, 4, 2, group=group, capacity=64, **OPTIONS)
    layer.distribute(dist.DeviceMesh.from_group(group, "cpu"))
    torch.compiler.reset()
    results = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        out = run(x)
        gradients = torch.autograd.grad(out.square().sum(), [*layer.parameters()])
        results.append([out, *(gradient.to_local() for gradient in gradients)])
    return results


@on_the_cpu
@worlds(distributed=(2,))
def test_a_distributed_layer_compiles(world):
    for eager, compiled in world.run(compile_distributed, [(torch.ones(n, 32).cumsum(0),) for n in (5, 3)]):
        torch.testing.assert_close(compiled, eager)


def wrap_wrongly(group, *, wrapper):
    layer, x = ng.moe.MoE(8, 8, 4, 2, recipe="bf16", group=group, capacity=16), torch.ones(2, 8)
    if wrapper == "DDP":
        wrapped = nn.parallel.DistributedDataParallel(layer, process_group=group)
    else:
        wrapped = fully_shard(layer, mesh=dist.DeviceMesh.from_group(group, "cpu"))
    with pytest.raises(RuntimeError, match="all hold the same ones"):
        wrapped(x)
    upcycled = ng.moe.MoE(8, 8, 4, 2, recipe="bf16", group=group, capacity=16)
    nn.init.ones_(upcycled.gate_up)
    upcycled(x)


@on_the_cpu
@worlds(distributed=(2,))
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_wrapper_that_makes_all_ranks_experts_the_same_is_refused(world, wrapper):
    world.run(wrap_wrongly, [()] * 2, wrapper=wrapper)


def tags_of_calls(group, x):
    layer = ng.moe.MoE(32, 16, 4, 2, group=group, capacity=1024, device=x.device, **OPTIONS)
    torch.compiler.reset()
    results = []
    for run in (layer, torch.compile(layer, fullgraph=True)):
        with mock.patch.object(
            Distributed, "_agreeing_on", autospec=True, side_effect=Distributed._agreeing_on
        ) as calls:
            run(x.requires_grad_()).square().sum().backward()
        results.append([call.args[2] for call in calls.call_args_list])
    return results


@pytest.mark.gpu
@worlds(distributed=(2,))
def test_inductor_keeps_eagers_order_of_calls_whatever_the_tokens(world):
    for eager, compiled in world.run(tags_of_calls, [(torch.randn(400, 32),), (torch.randn(0, 32),)]):
        assert len(eager) > 10
        assert compiled == eager
