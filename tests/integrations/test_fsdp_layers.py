"""Our layers under `fully_shard`: their gradients, where their stacks are cut, and what they keep."""

import contextlib
import copy
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.integrations.fsdp import placement, use_narrow_collectives
from support.compare import assert_all_same, assert_near, assert_same_bits
from support.problems import gaussian
from support.ranks import own_device, worlds

PLAIN = (torch.Tensor, nn.Parameter)


def make_layer(**options):
    torch.manual_seed(0)
    return ng.moe.MoE(48, 32, 4, 2, recipe="bf16", device=own_device(), **options)


def shard(module, group, **options):
    return fully_shard(module, mesh=DeviceMesh.from_group(group, own_device().type), **options)


def own_part(whole, like):
    """Gloo cannot gather a DTensor on a GPU."""
    return whole.chunk(like.device_mesh.size(), like.placements[0].dim)[like.device_mesh.get_local_rank()]


def backward_on_both(sharded, whole, group, *, needs_grad=False):
    """Each rank has its own tokens, and adds them to the result in place."""
    batches = gaussian(group.size(), 2, 9, 48, device=own_device(), dtype=torch.float32)
    for module, inputs in ((sharded, batches[group.rank()][None]), (whole, batches)):
        for x in inputs:
            x = x.clone().requires_grad_(needs_grad)
            out = module(x)
            out += x
            (out.square().sum() / len(inputs)).backward()


def check_gradients(sharded, whole, tolerance):
    for got, want in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_near(got.grad.to_local(), own_part(want.grad, got), tolerance)


def add_in_place(group, needs_grad):
    whole = make_layer()
    model = nn.Sequential(copy.deepcopy(whole))
    for module in (model[0], model):
        shard(module, group)
    backward_on_both(model, whole, group, needs_grad=needs_grad)
    check_gradients(model, whole, 1e-5)


@worlds(distributed=(2,))
@pytest.mark.parametrize("needs_grad", [False, True])
def test_adding_to_the_result_in_place_gives_the_unsharded_gradients(needs_grad, world):
    world.run(add_in_place, [()] * 2, needs_grad=needs_grad)


def train_with_a_stack_of_one(group, wire):
    whole = make_layer(shared_intermediate=32)
    layer = shard(make_layer(shared_intermediate=32), group, shard_placement_fn=placement)
    assert Shard(0) not in (*layer.shared_down.placements, *layer.shared_gate_up.placements)
    for weight in layer.parameters():
        assert weight.to_local().untyped_storage().nbytes() == weight.numel() * 4 // group.size()
        weight.detach().zero_()
    state = {
        name: DTensor.from_local(
            own_part(whole.get_parameter(name).detach(), own), own.device_mesh, own.placements
        )
        for name, own in layer.named_parameters()
    }
    set_model_state_dict(layer, state, options=StateDictOptions(strict=True))
    use_narrow_collectives(layer, all_gather=wire, reduce_scatter=wire)
    backward_on_both(layer, whole, group)
    check_gradients(layer, whole, 0.1 if wire else 1e-5)

    before = copy.deepcopy(whole)
    for got, want in zip(layer.parameters(), whole.parameters(), strict=True):
        got.grad.to_local().copy_(own_part(want.grad, got))
    for module in (layer, whole):
        ng.optim.Muon(ng.optim.param_groups(module)).step()
    for got, want, old in zip(layer.parameters(), whole.parameters(), before.parameters(), strict=True):
        assert_near(got.to_local() - own_part(old, got), own_part(want - old, got), 0.03)


@worlds(distributed=(2,))
@pytest.mark.parametrize("wire", [None, "fp8"])
def test_a_stack_of_one_is_cut_loaded_gathered_and_stepped(wire, world):
    world.run(train_with_a_stack_of_one, [()] * 2, wire=wire)


def count_in_mixed_precision(group):
    layer = make_layer(balance_bias=True)
    layer.expert_bias.fill_(1.001)
    shard(layer, group, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    layer(gaussian(301, 48, device=own_device(), seed=group.rank())).sum().backward()
    assert layer._load.sum() == 602
    assert_same_bits(layer.expert_bias, torch.full((4,), 1.001))


@worlds(distributed=(2,))
def test_mixed_precision_leaves_the_bias_and_the_counts_alone(world):
    world.run(count_in_mixed_precision, [()] * 2)


class Block(nn.Module):
    def __init__(self, is_checkpointed, **options):
        super().__init__()
        self.moe = ng.moe.MoE(256, 128, 16, 2, **options)
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        return x + (checkpoint(self.moe, x, use_reentrant=False) if self.is_checkpointed else self.moe(x))


class LiveMemory(TorchDispatchMode):
    """All that was allocated under it and still lives, whoever holds it."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {each.untyped_storage() for each in tree_leaves((args, kwargs)) if type(each) in PLAIN}
        self.storages |= {
            each.untyped_storage() for each in tree_leaves(result) if type(each) in PLAIN
        } - given
        return result


KINDS = {
    "fp8": {},
    "nvfp4": {"recipe": "nvfp4"},
    "lora": {"lora_rank": 2},
    "python": {"activation": nn.functional.glu},
}


def measure_four_layers(group, kind, is_checkpointed):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(is_checkpointed, device=own_device(), **KINDS[kind]) for _ in range(4)))
    for module in (*model, model):
        shard(module, group)
    x = gaussian(4, 256, device=own_device(), dtype=torch.float32).requires_grad_()
    # The first step also allocates what later ones reuse.
    model(x).sum().backward()
    kept, gradients = [], []
    for mode in (contextlib.nullcontext(), ng.moe.cast_weights("keep")):
        model.zero_grad()
        with mode:
            with LiveMemory() as memory:
                out = model(x)
            size = sum(storage.nbytes() for storage in memory.storages)
            out.sum().backward()
        kept.append(size / sum(block.moe.down.numel() * 3 for block in model))
        gradients.append([weight.grad.to_local() for weight in model.parameters()])
    assert_all_same(*gradients)
    return kept


@worlds(distributed=(2,))
@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_of_a_gathered_weight_is_kept_by_default(kind, is_checkpointed, world):
    """In bytes for each weight. The casts of `down` alone would be 0.33 in FP8, and 0.19 in NVFP4."""
    # Unfused, wgrad's activations are saved as cast, with 128 rows for each expert: 0.5 at these widths.
    most = 0.75 if kind in ("lora", "python") and not is_checkpointed else 0.1
    for default, on_request in world.run(
        measure_four_layers, [()] * 2, kind=kind, is_checkpointed=is_checkpointed
    ):
        assert default < most
        assert on_request < most if is_checkpointed else on_request > default + 0.5


def checkpoint_before_a_sharded_head(group):
    layer, whole = (ng.moe.MoE(48, 32, 4, 2, device=own_device()) for _ in range(2))
    whole.load_state_dict(layer.state_dict())
    head = nn.Linear(48, 48, device=own_device())
    x = gaussian(9, 48, device=own_device(), dtype=torch.float32).requires_grad_()
    head(whole(x)).sum().backward()
    shard(head, group)(checkpoint(layer, x, use_reentrant=False)).sum().backward()
    assert_all_same(*([weight.grad for weight in each.parameters()] for each in (layer, whole)))


@worlds(distributed=(2,))
def test_a_checkpointed_layer_outside_fsdp_may_feed_a_module_inside(world):
    world.run(checkpoint_before_a_sharded_head, [()] * 2)


class NarrowLinear(nn.Linear):
    def forward(self, x):
        return ng.linear(x, self.weight)


def count_kept_codes(group):
    def kept(module):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            module(torch.ones(4, 128, device=own_device(), requires_grad=True)).sum().backward()
        return sum(x.numel() for x in saved if x.dtype == torch.uint8)

    linear = NarrowLinear(128, 1024, bias=False, device=own_device())
    assert kept(linear) - kept(shard(linear, group)) == 128 * 1024


@worlds(distributed=(2,))
def test_linear_keeps_no_cast_of_a_gathered_weight(world):
    world.run(count_kept_codes, [()] * 2)


@pytest.fixture
def eight_ranks():
    """As the first of them. Collectives move no data."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((16, 8, 8), 0),
        ((1, 16, 8), 1),
        ((12, 8, 3), 1),
        ((1, 3, 8), 2),
        ((1, 3, 5), 0),
        ((1, 8), 0),
        ((3,), 0),
    ],
)
def test_a_stack_is_cut_along_its_first_even_dimension(shape, dim, eight_ranks):
    assert placement(torch.empty(shape)) == Shard(dim)


def test_experts_that_are_split_already_are_cut_over_the_other_ranks(eight_ranks):
    grid = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "ep"))
    stacks = [DTensor.from_local(torch.empty(own, 6, 8), grid["ep"], [Shard(0)]) for own in (2, 1)]
    assert list(map(placement, stacks)) == [Shard(0), Shard(1)]
    assert functools.partial(placement, ranks=4)(torch.empty(4, 8, 8)) == Shard(0)
    with pytest.raises(ValueError, match="ranks must be at least 1; got 0"):
        placement(torch.empty(4, 8, 8), ranks=0)
