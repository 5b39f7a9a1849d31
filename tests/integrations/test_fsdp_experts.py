"""`gather_experts_in_fp8`: what each rank casts, what crosses, and what the layer makes of it."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.gemm.precast import Precast
from narrowgauge.integrations.fsdp import experts, gather_experts_in_fp8, use_narrow_collectives
from narrowgauge.integrations.transformers import enable
from narrowgauge.quant import operands
from support import tiny_models
from support.compare import assert_all_same, assert_near, assert_same_bits
from support.families import Experts
from support.problems import gaussian
from support.ranks import own_device, worlds

IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def make_layer(experts=4, **options):
    torch.manual_seed(0)
    return ng.moe.MoE(256, 128, experts, 2, device=own_device(), **options)


def shard(layer, group, **options):
    model, mesh = nn.Sequential(layer), DeviceMesh.from_group(group, own_device().type)
    fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh)


def tokens(group, seed=0):
    return gaussian(40, 256, device=own_device(), seed=10 * seed + group.rank()).requires_grad_()


def local_gradients(model):
    return [each.grad.to_local() for each in model.parameters()]


def precast(weight):
    q = ng.quantize(weight.detach(), "fp8_128x128")
    return Precast(q.data.view(torch.uint8), q.scale, weight.dtype).requires_grad_()


def train_beside_plain_fsdp(group, recomputes):
    models = [shard(make_layer(shared_intermediate=128), group, mp_policy=IN_BF16) for _ in range(2)]
    assert gather_experts_in_fp8(models[0]) == ["0.gate_up", "0.down"]
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2) for each in models]
    for step in range(3):
        results = []
        for model, optimizer in zip(models, optimizers, strict=True):
            x = tokens(group, step)
            out = checkpoint(model, x, use_reentrant=False) if recomputes else model(x)
            out.float().square().sum().backward()
            results.append([out.detach(), x.grad, *local_gradients(model)])
            optimizer.step()
            optimizer.zero_grad()
        assert_all_same(*results)
    assert {type(each.to_local()) for each in models[0].state_dict().values()} == {torch.Tensor}


@worlds(distributed=(2, 4))
@pytest.mark.parametrize("recomputes", [False, True])
def test_steps_have_the_bits_of_casting_whole_weights_on_every_rank(recomputes, world):
    world.run(train_beside_plain_fsdp, [()] * world.size, recomputes=recomputes)


def gather_and_count(group):
    whole, sent = make_layer(), {}
    for is_cast in (False, True):
        model = shard(copy.deepcopy(whole), group, mp_policy=IN_BF16)
        if is_cast:
            gather_experts_in_fp8(model)
        model(tokens(group))

        def count(output_tensor, input_tensor, group, async_op=False, is_cast=is_cast):
            sent[is_cast] = input_tensor.nbytes
            output_tensor.copy_(ng.comm.all_gather(input_tensor, group=group))

        count.allocate = lambda size, **options: torch.empty(*size, **options)
        model[0].set_custom_all_gather(count)
        model[0].unshard()
    assert 0.5 < sent[True] / sent[False] < 0.505
    for name in ("gate_up", "down"):
        got, want = getattr(model[0], name), ng.quantize(getattr(whole, name).bfloat16(), "fp8_128x128")
        assert_all_same([got.codes, got.scale], [want.data.view(torch.uint8), want.scale])


@worlds(distributed=(2,))
def test_half_the_bytes_cross_and_they_are_a_one_rank_cast(world):
    world.run(gather_and_count, [()] * 2)


def count_casts(group):
    model = shard(make_layer(), group, mp_policy=IN_BF16)
    gather_experts_in_fp8(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        mock.patch.object(experts, "quantize", wraps=ng.quantize) as of_shards,
        mock.patch.object(operands, "cast_fp8", wraps=operands.cast_fp8) as in_layer,
    ):
        for step in (1, 2):
            for micro_batch in range(3):
                model(tokens(group, micro_batch)).sum().backward()
            optimizer.step()
            assert of_shards.call_count == 2 * step
    assert {len(call.args[0]) for call in of_shards.call_args_list} == {2}
    assert {call.args[0].dim() for call in in_layer.call_args_list} == {2}


@worlds(distributed=(2,))
def test_a_rank_casts_only_its_shard_once_a_step(world):
    world.run(count_casts, [()] * 2)


def change_between_gathers(group):
    model, x = shard(make_layer(), group, mp_policy=IN_BF16), tokens(group)
    gather_experts_in_fp8(model)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with torch.no_grad():
        first = model(x)
        model[0].down.mul_(2)
        assert_same_bits(model(x), 2 * first)
        model.load_state_dict(state)
        assert_same_bits(model(x), first)
        model.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
        assert_same_bits(model(x), first)
        # On a GPU, a failed assertion would end the process.
        if not x.is_cuda:
            model[0].down.to_local().data.add_(1)
            with pytest.raises(RuntimeError, match="a weight changed between two of FSDP2's gathers"):
                model(x)


@worlds(distributed=(2,))
def test_no_cast_outlives_a_change_of_its_weight(world):
    world.run(change_between_gathers, [()] * 2)


def beside_narrow_collectives(group):
    results = []
    for is_cast in (True, False):
        model = shard(make_layer(shared_intermediate=128), group, mp_policy=IN_BF16)
        if is_cast:
            gather_experts_in_fp8(model)
        use_narrow_collectives(model, reduce_scatter=None)
        model(tokens(group)).sum().backward()
        model[0].unshard()
        results.append(model[0].shared_down.detach().clone())
        if is_cast:
            want = ng.quantize(make_layer(shared_intermediate=128).down.bfloat16(), "fp8_128x128")
            assert_same_bits(model[0].down.scale, want.scale)
    assert_same_bits(*results)
    assert_near(results[0], exact := make_layer(shared_intermediate=128).shared_down, 0.04)
    assert not torch.equal(results[0], exact.bfloat16())


@worlds(distributed=(2,))
def test_the_other_matrices_still_take_the_wire(world):
    world.run(beside_narrow_collectives, [()] * 2)


def train_transformers(group, family):
    results, mesh = [], DeviceMesh.from_group(group, own_device().type)
    for is_cast in (True, False):
        model = tiny_models.build(family).to(own_device())
        enable(model)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=IN_BF16)
        assert not is_cast or len(gather_experts_in_fp8(model)) == 2 * len(model.model.layers)
        ids = torch.arange(24, device=own_device())[None] + group.rank()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*decodes experts")
            model(ids, labels=ids).loss.backward()
        results.append(torch.cat([each.flatten() for each in local_gradients(model)]))
    assert_near(*results, 0.05)


@worlds(distributed=(2,))
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_experts_read_the_blocks(family, world):
    world.run(train_transformers, [()] * 2, family=family)


@pytest.fixture
def two_fake_ranks():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh(own_device().type, (2,))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("count", "options", "reason"),
    [
        (3, {}, "the 2 ranks do not divide its 3 experts"),
        (4, {"shard_placement_fn": lambda _: Shard(1)}, "it is sharded along dimension 1"),
    ],
)
def test_a_weight_that_cannot_be_gathered_so_is_reported(count, options, reason, two_fake_ranks):
    layer = fully_shard(make_layer(count), mesh=two_fake_ranks, **options)
    with pytest.warns(UserWarning, match=f"is gathered at full width: {reason}"):
        assert gather_experts_in_fp8(layer) == []


def test_a_call_at_the_wrong_time_is_refused(two_fake_ranks):
    with pytest.raises(ValueError, match="must have been through fully_shard"):
        gather_experts_in_fp8(make_layer())
    with pytest.raises(ValueError, match="must hold routed experts; got a FSDPLinear"):
        gather_experts_in_fp8(fully_shard(nn.Linear(4, 4), mesh=two_fake_ranks))
    layer = fully_shard(make_layer(), mesh=two_fake_ranks)
    layer.unshard()
    with pytest.raises(RuntimeError, match="before the first gather; gate_up has had one"):
        gather_experts_in_fp8(layer)


def on_precast(x, ids, weights, gate_up, down, *, leaves, run=ng.moe.experts, **options):
    """Stored as the family stores them."""
    is_transposed = gate_up.stride(2) != 1
    leaves += [precast(each.mT if is_transposed else each) for each in (gate_up, down)]
    return run(x, ids, weights, *(each.mT if is_transposed else each for each in leaves), **options)


@pytest.mark.replayed
@pytest.mark.filterwarnings("error:.*decodes experts")
@pytest.mark.parametrize("name", ["biased", "gpt-oss", "python"])
def test_the_layer_gives_precast_weights_their_gradients(name, backend, device):
    layer, leaves = Experts.draw(name, 40, 144, 128, 2, 2, device), []
    got = layer.run(name, functools.partial(on_precast, leaves=leaves), trains_weights=False, others=leaves)
    want = layer.run(name)
    assert_all_same(got[:-2], want[:3] + want[5:])
    assert_all_same([each.mT if name == "gpt-oss" else each for each in got[-2:]], want[3:5])
    assert all(each.is_contiguous() for each in got[-2:])


@pytest.mark.filterwarnings("error:.*decodes experts")
def test_a_compiled_layer_reads_views_of_them(device):
    """As torchtitan holds the gate and up."""
    layer = Experts.draw("gemma", 40, 144, 128, 2, 2, device)
    leaves = [precast(layer.gate_up.unflatten(1, (2, 128))), precast(layer.down)]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run(gate_up, down):
        return ng.moe.experts(*layer[:3], gate_up.flatten(1, 2), down, activation="gelu_tanh")

    out, want = run(*leaves), layer.run("gemma")
    gate_up, down = torch.autograd.grad(out, leaves, layer.grad)
    assert_all_same([out, gate_up.flatten(1, 2), down], [want[0], *want[3:]])


def test_any_other_operation_decodes_them_and_none_changes_them(device):
    weight = gaussian(2, 130, 144, device=device)
    with pytest.warns(UserWarning, match="decodes experts that were gathered in FP8"):
        assert_same_bits(
            precast(weight)[1].detach(), ng.quantize(weight, "fp8_128x128").dequantize()[1].bfloat16()
        )
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot change a gathered FP8 weight"):
        precast(weight).mul_(2)
