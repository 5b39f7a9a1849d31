"""FSDP2 on our collectives: what each parameter and gradient loses on the way, and what crosses."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from narrowgauge.comm import distributed
from narrowgauge.integrations.fsdp import use_narrow_collectives
from narrowgauge.runtime.compat import lookup
from support.compare import assert_near, assert_same_bits
from support.problems import gaussian
from support.ranks import own_device, worlds
from support.synchronization import forbidding_synchronization

HAS_GPU = torch.cuda.is_available()
POOL = 4 if HAS_GPU else 6
on_three_ranks = worlds(distributed=(3,), kernels=(3,) if HAS_GPU else ())

# Neighbours differ by far more than FP8's range, and no shard is a whole number of blocks.
SHAPES = {
    "norm": ((13,), 1.0),
    "tiny": ((20, 23), 1e-8),
    "huge": ((2, 9, 21), 1e3),
    "router": ((4, 23), 1e-4),
    "small": ((17, 11), 1e-4),
    "embed": ((7, 23), 1.0),
}
MATRICES = ("tiny", "huge", "small")
ERRORS = {"fp8": 0.035, "mxfp8": 0.045, "int8": 0.01, None: 0}


class Probe(nn.Module):
    """Shows the weights that it was given, and makes their gradients those that it is passed."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for seed, (name, (shape, scale)) in enumerate(shapes.items()):
            values = gaussian(*shape, device=own_device(), dtype=torch.float32, seed=seed) * scale
            self.register_parameter(name, nn.Parameter(values))

    def forward(self, gradients):
        self.seen = {name: x.detach().clone() for name, x in self.named_parameters()}
        return sum((getattr(self, name) * gradient).sum() for name, gradient in gradients.items())


def gradients_of(rank, shapes=SHAPES):
    """They are as far apart as the weights. Any few of them add up exactly."""
    return {
        name: (gaussian(*shape, device=own_device(), seed=10 * rank + seed).float() * 16).round()
        * 2.0 ** (-14 * ((seed + 1) % 3))
        for seed, (name, (shape, _)) in enumerate(shapes.items(), start=1)
    }


def shard(model, group, **options):
    return fully_shard(model, mesh=DeviceMesh.from_group(group, own_device().type), **options)


def assert_rounded(got, want, tolerance):
    assert_near(got, want, tolerance)
    assert not tolerance or not torch.equal(got, want)


def check_gradients(model, group, names, divisor, tolerance, slack=1e-6):
    every = [gradients_of(rank) for rank in range(group.size())]
    for name in names:
        grad = getattr(model, name).grad
        mesh, total = grad.device_mesh, sum(own[name] for own in every) / divisor
        rows = -(-len(total) // mesh.shape[-1])
        want = total[mesh.get_local_rank(mesh.ndim - 1) * rows :][:rows]
        if tolerance and name in MATRICES and want.numel():
            assert_rounded(grad.to_local(), want, tolerance)
        else:
            assert_near(grad.to_local(), want, slack)


def run_probe(group, gather="fp8", scatter="fp8", dtype=torch.float32, divisor=None, only_sums=False):
    whole = Probe()
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    # The call finds a module inside another, which has no parameters of its own.
    model = shard(copy.deepcopy(whole), group, mp_policy=policy)
    use_narrow_collectives(nn.Sequential(model), all_gather=gather, reduce_scatter=scatter)
    if divisor:
        model.set_gradient_divide_factor(divisor)
    model.set_force_sum_reduction_for_comms(only_sums)
    model(gradients_of(group.rank())).backward()
    for name, want in whole.named_parameters():
        assert_rounded(model.seen[name], want.to(dtype), ERRORS[gather] * (name in MATRICES))
    check_gradients(model, group, SHAPES, divisor or group.size(), 1.3 * ERRORS[scatter])
    return model.seen


@on_three_ranks
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gather": "mxfp8", "scatter": "int8", "dtype": torch.bfloat16, "divisor": 7.0},
        {"gather": None, "only_sums": True},
        {"gather": "int8", "scatter": None, "divisor": 0.5},
    ],
    ids=str,
)
def test_matrices_lose_only_their_own_rounding_and_the_rest_nothing(options, world):
    first, *others = world.run(run_probe, [()] * 3, **options)
    for name in SHAPES:
        for other in others:
            assert_same_bits(other[name], first[name])


@worlds(kernels=(2,))
def test_it_runs_on_the_symmetric_transport(world):
    world.run(run_probe, [()] * 2)
    assert world.launches == ["portable_gather"] * 2 + ["portable_reduce"] * 2


def run_with_gaps(group):
    """A frozen float16 matrix makes FSDP2 gather bytes, from an odd place; then a gradient is missing."""
    whole = Probe()
    whole.huge = nn.Parameter(whole.huge.detach().half(), requires_grad=False)
    model = shard(copy.deepcopy(whole), group)
    use_narrow_collectives(model)
    for absent, tolerance in [({"huge"}, 1.3 * ERRORS["fp8"]), ({"huge", "norm"}, 0)]:
        gradients = {name: x for name, x in gradients_of(group.rank()).items() if name not in absent}
        model.zero_grad()
        model(gradients).backward()
        check_gradients(model, group, gradients, group.size(), tolerance)
    for name, want in whole.named_parameters():
        assert_rounded(model.seen[name], want, ERRORS["fp8"] * (name in MATRICES))


@on_three_ranks
def test_mixed_dtypes_frozen_parameters_and_unused_ones(world):
    world.run(run_with_gaps, [()] * 3)


def run_on_part_of_the_ranks(group):
    model = fully_shard(
        Probe(), mesh=init_device_mesh(own_device().type, (POOL // 2, 2), mesh_dim_names=("copy", "cut"))
    )
    use_narrow_collectives(model)
    model(gradients_of(group.rank())).backward()
    check_gradients(model, group, SHAPES, POOL, 1.3 * ERRORS["fp8"])
    model = shard(Probe(), group, reshard_after_forward=2)
    use_narrow_collectives(model)
    loss = model(gradients_of(group.rank()))
    model.unshard()
    for name, again in model.named_parameters():
        assert_same_bits(again, model.seen[name])
    loss.backward()


@worlds(**{"kernels" if HAS_GPU else "distributed": (POOL,)})
def test_hsdp_averages_over_all_ranks_and_a_partial_reshard_does_not_round_again(world):
    world.run(run_on_part_of_the_ranks, [()] * POOL)


def run_on_two_meshes(group):
    """As torchtitan's experts: one matrix is sharded over pairs of ranks, and the rest over all."""
    whole = Probe()
    model = copy.deepcopy(whole)
    grid = init_device_mesh(own_device().type, (POOL // 2, 2), mesh_dim_names=("copy", "cut"))
    pairs = _fsdp_common.HSDPMeshInfo(grid, shard_mesh_dim=1, replicate_mesh_dim=0)
    placements = {model.huge: _fsdp_common.ShardPlacementResult(Shard(0), pairs)}
    shard(model, group, shard_placement_fn=placements.get)
    assert model.huge.device_mesh != model.tiny.device_mesh
    use_narrow_collectives(model)
    model(gradients_of(group.rank())).backward()
    for name, want in whole.named_parameters():
        assert_rounded(model.seen[name], want, ERRORS["fp8"] * (name in MATRICES))
    check_gradients(model, group, SHAPES, POOL, 1.3 * ERRORS["fp8"])


@pytest.mark.skipif(not hasattr(_fsdp_common, "ShardPlacementResult"), reason="needs a newer FSDP2")
@worlds(**{"kernels" if HAS_GPU else "distributed": (POOL,)})
def test_one_module_has_parameters_on_two_meshes(world):
    world.run(run_on_two_meshes, [()] * POOL)


def run_with_newer_options(group, option):
    whole = Probe()
    model, options, used = copy.deepcopy(whole), {}, set(SHAPES)
    dtypes = dict.fromkeys(SHAPES, torch.float32)
    if option == "grad_dtype":
        # FSDP2 then moves this gradient behind the others.
        model.tiny.grad_dtype = torch.bfloat16
        options["mp_policy"] = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    elif option == "param_dtype":
        dtypes |= dict.fromkeys(["tiny", "huge", "router"], torch.bfloat16)
        by_shape = {SHAPES[name][0]: dtype for name, dtype in dtypes.items()}
        options["mp_policy"] = MixedPrecisionPolicy(
            torch.bfloat16, torch.float32, param_dtype_override_fn=lambda weight: by_shape[weight.shape]
        )
    shard(model, group, **options)
    use_narrow_collectives(model)
    if option == "unused":
        model.set_reduce_scatter_unused_params(True)
        used.remove("norm")
    model({name: x for name, x in gradients_of(group.rank()).items() if name in used}).backward()
    for name, want in whole.named_parameters():
        assert_rounded(model.seen[name], want.to(dtypes[name]), ERRORS["fp8"] * (name in MATRICES))
    check_gradients(model, group, used, group.size(), 1.3 * ERRORS["fp8"])


@pytest.mark.skipif(
    not hasattr(MixedPrecisionPolicy, "param_dtype_override_fn"), reason="needs a newer FSDP2"
)
@on_three_ranks
@pytest.mark.parametrize("option", ["grad_dtype", "param_dtype", "unused"])
def test_options_that_move_parameters_in_the_buffers(option, world):
    world.run(run_with_newer_options, [()] * 3, option=option)


def count_link_bytes(group, wire):
    shapes = {"norm": ((128,), 1.0), "up": ((256, 128), 1.0), "down": ((128, 256), 1.0)}
    # Releases differ in the default dtype of the reduction.
    model = shard(Probe(shapes), group, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    use_narrow_collectives(model, all_gather=wire, reduce_scatter=wire)
    calls = [(dist, "all_to_all_single"), (dist, "all_reduce")]
    calls += [(distributed, "all_gather_single"), (distributed, "reduce_scatter_single")]
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(*call, wraps=getattr(*call))) for call in calls]
        model(gradients_of(group.rank(), shapes)).backward()
    return sum(max(x.nbytes for x in call.args[:2]) for spy in spies for call in spy.call_args_list)


@worlds(distributed=(2,))
def test_matrices_cross_as_codes_and_scales(world):
    plain, narrow = (world.run(count_link_bytes, [()] * 2, wire=wire)[0] for wire in (None, "fp8"))
    assert plain == 2 * (2 * 128 + 2 * 65536)
    assert narrow == 2 * (2 * 128 + 65536 // 128 * 132)


def train_layers(group, wire):
    """Layers of their own, so that FSDP2 prefetches on its side streams while others compute."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.RMSNorm(1024), nn.Linear(1024, 1024)) for _ in range(4)]
    whole = nn.Sequential(*layers).to(own_device())
    model = copy.deepcopy(whole)
    for module in (*model, model):
        shard(module, group)
    use_narrow_collectives(model, all_gather=wire, reduce_scatter=wire)
    x = gaussian(group.size(), 512, 1024, device=own_device(), dtype=torch.float32)
    (3 * (whole(x) - x).square().mean()).backward()
    for step in range(3):
        with forbidding_synchronization() if step else contextlib.nullcontext():
            (model(x[group.rank()]) - x[group.rank()]).square().mean().backward()
    for got, want in zip(model.parameters(), whole.parameters(), strict=True):
        assert_near(got.grad.to_local(), want.grad.chunk(group.size())[group.rank()], 0.15 if wire else 1e-3)


@pytest.mark.gpu
@worlds(kernels=(4,))
@pytest.mark.parametrize("wire", [None, "fp8"])
def test_layers_overlap_and_accumulate_without_waiting_for_the_gpu(wire, world):
    world.run(train_layers, [()] * 4, wire=wire)


@pytest.fixture
def layers():
    """Two sharded layers on one rank of two, which never communicates."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    yield nn.Sequential(*(fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "name", ["_get_fsdp_state", "_reduce_scatter_comm", "_module_info", "padded_sharded_param_size"]
)
def test_a_missing_private_name_warns_once_and_changes_nothing(name, layers, monkeypatch):
    first, last = (layer._get_fsdp_state()._fsdp_param_group for layer in layers)
    before = first._all_gather_comm, first._reduce_scatter_comm, last._all_gather_comm
    owner = next(each for each in (FSDPModule, last, last.fsdp_params[-1]) if hasattr(each, name))
    monkeypatch.delattr(owner, name)
    lookup.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use_narrow_collectives(layers)
        use_narrow_collectives(layers)
    (warning,) = caught
    assert name in str(warning.message)
    assert "torch's own collectives, at full width" in str(warning.message)
    assert (first._all_gather_comm, first._reduce_scatter_comm, last._all_gather_comm) == before


def test_bad_input_says_what_was_needed_and_what_came():
    with pytest.raises(ValueError, match="must have been through fully_shard; got a Linear that has not"):
        use_narrow_collectives(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"reduce_scatter must be .*'fp8'.*; got 'bf16'"):
        use_narrow_collectives(nn.Linear(2, 2), reduce_scatter="bf16")
    with pytest.raises(TypeError, match=r"must be an nn\.Module; got list"):
        use_narrow_collectives([])
