"""Tensor-parallel Newton-Schulz."""

import numpy as np
import pytest
import torch

import narrowgauge as ng
from narrowgauge.core.backend import choose_backend
from narrowgauge.optim import coefficients, newton_schulz
from support import golden
from support.compare import assert_near, assert_same_bits
from support.problems import gaussian
from support.ranks import worlds
from support.synchronization import forbidding_synchronization

HAS_GPU = torch.cuda.is_available()
on_three_ranks = worlds(distributed=(3,), kernels=(3,) if HAS_GPU else ())


def call(group, x, **options):
    return newton_schulz(x, group=group, **options)


def sharded(world, x, sizes, dim, function=call, **options):
    return torch.cat(world.run(function, [(part,) for part in x.split(sizes, dim)], dim=dim, **options), dim)


def exact(x, steps=5):
    x = x.double() / x.double().norm(dim=(-2, -1), keepdim=True)
    for a, b, c in [coefficients.SIMPLE] * steps:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


@on_three_ranks
@pytest.mark.parametrize(
    ("shape", "sizes", "dim"),
    [
        ((24, 70), [40, 0, 30], 1),
        ((2, 3, 70, 24), [0, 1, 69], -2),
        ((70, 24), [8, 8, 8], -1),
        pytest.param((2, 1024, 6000), [4096, 1904, 0], 2, marks=pytest.mark.gpu),
    ],
)
def test_uneven_and_empty_shards_are_as_near_float64_as_the_whole(shape, sizes, dim, world):
    x = gaussian(*shape, device="cpu", dtype=torch.float32)
    want = exact(x)
    error = ((newton_schulz(x) - want).norm() / want.norm()).item()
    assert_near(sharded(world, x, sizes, dim), want, 1.5 * error)


@worlds(kernels=(2,), streams=(2,))
def test_it_runs_on_the_symmetric_kernels(world):
    x = gaussian(9, 20, device="cpu")
    assert_near(
        sharded(world, x, [20, 0] if world.kind == "streams" else [17, 3], 1, steps=1), exact(x, 1), 0.01
    )
    assert world.launches.count("portable_syrk_gemm") == 3
    assert world.launches.count("portable_reduce") == 2


@on_three_ranks
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 2.0**100), (torch.float64, 2.0**900)])
def test_scale_does_not_matter_zero_stays_zero_and_nan_spoils_only_its_matrix(dtype, scale, world):
    x = gaussian(8, 20, device="cpu", dtype=dtype) * torch.linspace(1, 9, 20, dtype=dtype)
    x = torch.stack([x, x * scale, x / scale, x * 0, x])
    x[4, 0, 0] = torch.nan
    usual, huge, tiny, zero, spoilt = sharded(world, x, [7, 13, 0], -1)
    assert_near(usual, exact(x[0]), 0.05)
    assert_same_bits(huge, usual)
    assert_same_bits(tiny, usual)
    assert not zero.any()
    assert spoilt.isnan().all()


@worlds(distributed=(2,), kernels=(2,) if HAS_GPU else ())
def test_problem_86(world):
    with np.load(golden.path("problems/86_tp_muon_orthogonalization.npz")) as arrays:
        x, want = (
            torch.cat([torch.from_numpy(arrays[f"rank{rank}/{key}"]) for rank in range(2)], 1)
            for key in ("arg0", "out0")
        )
    assert_near(sharded(world, x.bfloat16(), [12, 12], 1, coefficients="quintic"), want, 0.04)


def compiled(group, x, dim, compiler):
    def doubled(x):
        return 2 * newton_schulz(x, group=group, dim=dim)

    torch._dynamo.reset()
    with torch.autocast(x.device.type, torch.float16):
        got = torch.compile(doubled, fullgraph=True, backend=compiler)(x)
    assert_same_bits(got, doubled(x))
    arguments = (x[None], [*coefficients.SIMPLE], choose_backend(x.device), None, group.group_name, dim)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.narrowgauge.sharded_newton_schulz, arguments, test_utils=checks)
    return got / 2


@worlds(distributed=(2,), kernels=(2,) if HAS_GPU else ())
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_it_compiles_even_where_the_shard_is_empty(compiler, world):
    x = gaussian(20, 8, device="cpu", dtype=torch.float32)
    assert_near(sharded(world, x, [20, 0], -2, compiled, compiler=compiler), exact(x), 0.05)


def without_waiting(group, x, dim):
    call(group, x, dim=dim)
    with forbidding_synchronization():
        return call(group, x, dim=dim)


@pytest.mark.gpu
@worlds(kernels=(2,))
def test_it_never_waits_for_the_gpu(world):
    x = gaussian(256, 1024, device="cpu")
    assert_near(sharded(world, x, [1000, 24], -1, without_waiting), exact(x), 0.05)


def disagree(group, x):
    with pytest.raises(ng.comm.CommError, match="different shapes, options"):
        newton_schulz(x, group=group, dim=group.rank())
    with pytest.raises(ng.comm.CommError, match="different shapes, options"):
        newton_schulz(x[: 4 * group.rank()], group=group, dim=1)


@worlds(distributed=(2,))
def test_ranks_that_disagree_all_raise(world):
    world.run(disagree, [(torch.ones(4, 4),)] * 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 1}, ValueError, "needs both group and dim; got only dim"),
        ({"group": "world"}, ValueError, "got only group"),
        ({"group": "world", "dim": 0}, ValueError, r"one of the last two of x, of shape \(2, 4, 4\); got 0"),
        ({"group": "world", "dim": 3}, ValueError, "dim must be .*; got 3"),
        ({"group": "world", "dim": 1}, TypeError, "group must be a ProcessGroup"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(options, error, message):
    with pytest.raises(error, match=message):
        newton_schulz(torch.ones(2, 4, 4), **options)
