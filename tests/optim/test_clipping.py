"""`clip_grad_norm_`, against torch's on whole gradients."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import narrowgauge as ng
from narrowgauge.optim import clip_grad_norm_
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.problems import gaussian
from support.ranks import own_device, worlds
from support.synchronization import forbidding_synchronization

HAS_GPU = torch.cuda.is_available()
# Making a mesh of two dimensions takes every process of the pool.
POOL = 4 if HAS_GPU else 6
whole_pool = worlds(distributed=(POOL,), kernels=(POOL,) if HAS_GPU else ())


def with_gradients(*gradients):
    weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    return weights


def draw(*shape, seed=0, dtype=torch.float32):
    return gaussian(*shape, device=own_device(), dtype=dtype, seed=seed)


def grads(weights):
    return [weight.grad for weight in weights]


@pytest.mark.parametrize("norm_type", [2.0, 1, 3.5, "inf", math.inf])
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e4, math.inf])
def test_it_is_torchs(max_norm, norm_type, device):
    gradients = [draw(7, 5).T, draw(3, seed=1), draw(1)[0], draw(4, dtype=torch.float64, seed=2)]
    ours, theirs = with_gradients(*gradients), with_gradients(*gradients)
    others = [*with_gradients(draw(0, 3)), nn.Parameter(draw(2))]
    got = clip_grad_norm_(iter(ours + others), max_norm, norm_type)
    torch.testing.assert_close(got, nn.utils.clip_grad_norm_(theirs, max_norm, norm_type), rtol=1e-6, atol=0)
    assert_all_near(grads(ours), grads(theirs), 0 if max_norm > 1 else 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("max_norm", [0, 0.5, 1e4, "NaN"])
def test_the_kernel_for_large_gradients_gives_torchs_bits(max_norm, dtype, launches, monkeypatch, device):
    monkeypatch.setattr("narrowgauge.optim.clipping._LEAST_FOR_A_LAUNCH", {device.type: 100})
    gradients = [draw(*shape, dtype=dtype) for shape in ((3, 3001), (99,), (20, 30))]
    if max_norm == "NaN":
        gradients[1][0], max_norm = math.nan, 1
    ours, theirs = (with_gradients(*gradients[:2], gradients[2].T) for _ in range(2))
    version = ours[0].grad._version
    for name, weights in (("triton", ours), ("reference", theirs)):
        with ng.backend(name):
            clip_grad_norm_(weights, max_norm)
    assert launches == ["scale_gradient"]
    assert ours[0].grad._version > version
    torch.testing.assert_close(grads(ours), grads(theirs), rtol=0, atol=0, equal_nan=True)


def test_an_offloaded_gradient_is_clipped_whatever_back_end_is_forced():
    (weight,) = with_gradients(torch.ones(2**22))
    with ng.backend("hopper"):
        assert clip_grad_norm_(weight, 1024.0) == 2048
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_the_norm_is_taken_in_float32(dtype, device):
    (weight,) = with_gradients(torch.full((49,), 2.0**14 + 128, dtype=dtype, device=device))
    norm = clip_grad_norm_(weight, torch.tensor([700.0], device=device))
    torch.testing.assert_close(norm, torch.tensor(7 * (2.0**14 + 128), device=device), rtol=1e-6, atol=0)
    assert_near(weight.grad.abs(), torch.full((49,), 100), 0.01)


@pytest.mark.parametrize("norm_type", [2, "inf"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_gradient_does_what_it_does_in_torch(bad, norm_type, device):
    ours, theirs = (with_gradients(draw(3), torch.tensor([1, bad], device=device)) for _ in range(2))
    assert_same_bits(clip_grad_norm_(ours, 1, norm_type), nn.utils.clip_grad_norm_(theirs, 1, norm_type))
    assert_all_same(grads(ours), grads(theirs))


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_infinity_only_measures(bad, kind, device):
    gradients = [draw(3), draw(3, dtype=torch.bfloat16), torch.tensor([1, bad], device=device)]
    weights = with_gradients(*gradients)
    norm = clip_grad_norm_(weights, kind(math.inf))
    torch.testing.assert_close(norm, torch.tensor(bad, device=device), equal_nan=True)
    assert_all_same(grads(weights), gradients)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0.502, 1e-8])
def test_the_scale_is_not_rounded_to_the_gradients_dtype(scale, dtype, device):
    gradients = [(4096 * draw(*shape)).to(dtype) for shape in [(30, 7), (1,)]]
    gradients.append(torch.tensor(2.0**15, dtype=dtype, device=device))
    weights = with_gradients(*gradients)
    # A power of two as the norm makes the scale exact.
    assert clip_grad_norm_(weights, scale * 2**15, "inf") == 2**15
    assert_all_same(grads(weights), [(each.float() * scale).to(dtype) for each in gradients])


def test_no_gradients_have_norm_zero(device):
    assert_same_bits(clip_grad_norm_([], 1), torch.tensor(0.0))
    assert_same_bits(clip_grad_norm_([nn.Parameter(draw(2))], 1), torch.tensor(0.0))
    with pytest.warns(UserWarning, match="exhausted iterator") as caught:
        clip_grad_norm_(iter([]), 1)
    assert caught[0].filename == __file__


def test_it_reads_no_value():
    """Meta tensors have none."""
    weights = with_gradients(*(torch.empty(3, device="meta", dtype=d) for d in (torch.float32, torch.half)))
    assert clip_grad_norm_(weights, torch.empty((), device="meta")).is_meta


def test_it_compiles_whole(device):
    ours, theirs = (with_gradients(draw(3, 4), draw(5, seed=1)) for _ in range(2))
    compiled = torch.compile(clip_grad_norm_, fullgraph=True, backend="aot_eager")
    assert_near(compiled(ours, 1.0), nn.utils.clip_grad_norm_(theirs, 1.0), 1e-6)
    assert_all_near(grads(ours), grads(theirs), 1e-6)


@pytest.mark.gpu
def test_it_never_waits_for_the_gpu_and_can_be_captured():
    ours, theirs = (with_gradients(draw(300, 40), draw(5, dtype=torch.bfloat16)) for _ in range(2))
    with forbidding_synchronization():
        clip_grad_norm_(ours, 1e9)
        clip_grad_norm_(ours, torch.tensor(math.inf))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = clip_grad_norm_(ours, 1)
    torch._foreach_mul_(grads(ours + theirs), 4)
    graph.replay()
    assert_near(norm, nn.utils.clip_grad_norm_(theirs, 1), 1e-4)
    assert_all_near(grads(ours), grads(theirs), 0.01)


@pytest.mark.parametrize(
    ("extra", "arguments", "error", "message"),
    [
        ([], (-1,), ValueError, "max_norm must be at least 0; got -1"),
        ([], (math.nan,), ValueError, "max_norm must be at least 0; got nan"),
        ([], (None,), TypeError, "max_norm must be a number or a tensor; got NoneType"),
        ([], (torch.ones(2),), ValueError, r"must hold one value; got shape \(2,\)"),
        ([], (1, 0), ValueError, "norm_type must be above 0, or 'inf'; got 0"),
        ([], (1, "fro"), ValueError, "norm_type must be above 0, or 'inf'; got 'fro'"),
        ([("name", torch.ones(2))], (1,), TypeError, "each of parameters must be a tensor; got tuple"),
        (with_gradients(torch.ones(2).to_sparse()), (1,), RuntimeError, "gradients must be dense"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(extra, arguments, error, message):
    weights = with_gradients(torch.ones(4))
    with pytest.raises(error, match=message):
        clip_grad_norm_(weights + extra, *arguments)
    assert (weights[0].grad == 1).all()


def test_it_needs_parameters_rather_than_a_model():
    with pytest.raises(TypeError, match="a tensor or an iterable of them; got Linear"):
        clip_grad_norm_(nn.Linear(2, 2), 1)


@functools.cache
def grid():
    return init_device_mesh(own_device().type, (POOL // 2, 2), mesh_dim_names=("outer", "inner"))


def line(group):
    return DeviceMesh.from_group(group, own_device().type)


def place(x, mesh, *placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def with_fsdp(x, mesh):
    module = nn.Module()
    module.weight = nn.Parameter(x)
    return fully_shard(module, mesh=mesh).weight.detach()


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


LAYOUTS = {
    "plain": lambda x: x,
    "fsdp": lambda x: with_fsdp(x, line(dist.group.WORLD)),
    "hsdp": lambda x: with_fsdp(x, grid()),
    "strided": lambda x: with_fsdp(place(x, grid()["inner"], Shard(0)), grid()["outer"]),
    "two dimensions": lambda x: place(x, grid(), Shard(1), Shard(0)),
    "replicas": lambda x: place(x, grid(), Replicate(), Replicate()),
    "inner": lambda x: place(x, grid()["inner"], Shard(1)),
    "outer": lambda x: place(x, grid()["outer"], Shard(0)),
}
# Even, uneven, and so short that ranks hold nothing.
SHAPES = [(12, 6), (7, 5), (1, 1)]


def counting():
    spies = {name: mock.Mock(wraps=getattr(ng.comm, name)) for name in ("all_gather", "all_reduce")}
    return mock.patch.multiple(ng.comm, **spies), spies


def clip_mixed(_, layouts, norm_type):
    cases = [(LAYOUTS[layout], shape) for layout in layouts for shape in SHAPES]
    whole = with_gradients(*(draw(*shape, seed=seed) for seed, (_, shape) in enumerate(cases)))
    sharded = with_gradients(*(lay(weight.grad) for (lay, _), weight in zip(cases, whole, strict=True)))
    patch, spies = counting()
    with patch:
        norm = clip_grad_norm_(sharded, 0.5, norm_type)
    assert type(norm) is torch.Tensor
    assert_near(norm, nn.utils.clip_grad_norm_(whole, 0.5, norm_type), 1e-6)
    for (lay, _), got, want in zip(cases, sharded, whole, strict=True):
        assert_near(local(got.grad), local(lay(want.grad)), 1e-6)
    return norm, sum(spy.call_count for spy in spies.values())


@whole_pool
@pytest.mark.parametrize(
    ("layouts", "norm_type", "collectives"),
    [
        (tuple(LAYOUTS), 2, 3),
        (tuple(LAYOUTS), "inf", 3),
        (("strided", "plain", "fsdp"), 1, 1),
        (("hsdp",), 2, 2),
    ],
)
def test_any_mix_of_meshes_has_the_norm_of_the_whole_gradients(layouts, norm_type, collectives, world):
    norms, counts = zip(
        *world.run(clip_mixed, [()] * POOL, layouts=layouts, norm_type=norm_type), strict=True
    )
    assert_all_same(norms, norms[:1] * POOL)
    assert counts == (collectives,) * POOL


def clip_unsummed(_):
    mesh, (outer, inner) = grid(), grid().get_coordinate()
    whole = with_gradients(*(draw(7, 5, seed=seed) for seed in range(5)))
    sharded = [nn.Parameter(place(weight.detach(), mesh, Shard(0), Replicate())) for weight in whole]

    def forms():
        a, b, c, d, e = grads(whole)
        rows = [local(place(x, mesh, Shard(0), Replicate())) for x in (a, b, c)]
        return [
            *((torch.where((x > 0) == inner, x, 0), Shard(0), Partial()) for x in rows[:2]),
            (rows[2] * 2 * inner, Shard(0), Partial("avg")),
            (d * (outer == 1) * (inner - 0.25) * 2, Partial(), Partial()),
            (local(place(e, mesh, Replicate(), Shard(1))), Replicate(), Shard(1)),
        ]

    for weight, (values, *placements) in zip(sharded, forms(), strict=True):
        weight.grad = DTensor.from_local(values.clone(), mesh, placements, shape=weight.shape, stride=(5, 1))
    patch, spies = counting()
    with patch:
        norm = clip_grad_norm_(sharded, 0.5)
    assert spies["all_reduce"].call_count == 4
    assert_near(norm, nn.utils.clip_grad_norm_(whole, 0.5), 1e-6)
    for weight, (values, *placements) in zip(sharded, forms(), strict=True):
        assert weight.grad.placements == tuple(placements)
        assert_near(local(weight.grad), values, 1e-6)
    sharded[0].grad = DTensor.from_local(draw(7, 5), mesh, [Replicate(), Partial("product")])
    with pytest.raises(ValueError, match=r"reduced by one of sum, avg, max, min; got .*product"):
        clip_grad_norm_(sharded, 0.5)
    return norm


@whole_pool
def test_partial_gradients_are_summed_for_the_norm_and_stay_partial(world):
    norms = world.run(clip_unsummed, [()] * POOL)
    assert_all_same(norms, norms[:1] * POOL)


def clip_with_gaps(group):
    rank, mesh, ones = group.rank(), line(group), torch.ones(3, 4, device=own_device())

    def norm(placement, absent=None, poisoned=None, norm_type=1):
        (weight,) = with_gradients(place(ones.bfloat16(), mesh, placement))
        local(weight.grad).mul_(math.nan if rank == poisoned else 1)
        weight.grad = None if rank == absent else weight.grad
        return clip_grad_norm_([weight], 1, norm_type)

    shards = [norm(Shard(0), absent=absent) for absent in (0, 2)]
    replicas = [norm(Replicate(), absent=absent) for absent in (0, 2)]
    return torch.stack([*shards, *replicas, *(norm(Shard(0), None, each, "inf") for each in range(3))])


@worlds(distributed=(3,))
def test_a_gradient_that_one_rank_lacks_or_spoils_gives_all_the_same_norm(world):
    want = torch.tensor([8, 8, 0, 12, math.nan, math.nan, math.nan])
    assert_all_same(world.run(clip_with_gaps, [()] * 3), [want] * 3)


def clip_experts(group):
    torch.manual_seed(0)
    whole = ng.moe.MoE(16, 16, 4, 2, shared_intermediate=16, device=own_device())
    split = ng.moe.MoE(16, 16, 4, 2, shared_intermediate=16, device=own_device(), group=group)
    split.distribute(line(group))
    for seed, (one, many) in enumerate(zip(whole.parameters(), split.parameters(), strict=True)):
        one.grad = draw(*one.shape, seed=seed)
        many.grad = place(one.grad.clone(), many.device_mesh, *many.placements)
    return clip_grad_norm_(split.parameters(), 1), nn.utils.clip_grad_norm_(whole.parameters(), 1)


@worlds(distributed=(2,))
def test_a_distributed_layer_counts_each_expert_and_the_router_once(world):
    assert_all_near(*zip(*world.run(clip_experts, [()] * 2), strict=True), 1e-6)


def clip_on_kernels(group):
    whole = with_gradients(draw(5, 3), draw(4, seed=1))
    mesh, (rows, gain) = line(group), grads(whole)
    sharded = with_gradients(place(rows, mesh, Shard(0)), place(gain, mesh, Replicate()))
    sharded[1].grad = DTensor.from_local(gain / 2, mesh, [Partial()])
    norm = clip_grad_norm_(sharded, math.inf)
    if HAS_GPU:
        with forbidding_synchronization():
            clip_grad_norm_(sharded, math.inf)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            norm = clip_grad_norm_(sharded, 1)
        graph.replay()
    assert_near(norm, nn.utils.clip_grad_norm_(whole, 1), 1e-6)


@worlds(kernels=(2,))
def test_on_symmetric_memory_it_never_waits_and_can_be_captured(world):
    world.run(clip_on_kernels, [()] * 2)
    assert world.launches
