import random

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from support.collectives import call, call_and_differentiate, draw, expected
from support.compare import assert_all_near, assert_all_same, assert_same_bits
from support.ranks import worlds

EVERYWHERE = worlds(kernels=(2, 3, 4), distributed=(3,), streams=(2, 3, 4, 8))
ONE_OF_EACH = worlds(kernels=(2,), distributed=(2,), streams=(8,))
KERNELS = {"all_gather": "portable_gather", "all_to_all": "portable_gather"}
NAMES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]


def check(world, name, xs, symmetric=False, **options):
    got = world.run(call, [(x,) for x in xs], name=name, symmetric=symmetric, **options)
    want = expected(name, xs, **options)
    assert world.launches == ([] if world.kind == "distributed" else [KERNELS.get(name, "portable_reduce")])
    assert all(result.is_contiguous() for result in got)
    is_sum = "reduce" in name and options.get("op", "sum") in ("sum", "avg") and xs[0].is_floating_point()
    if is_sum and options.get("wire"):
        # A fused multiply-add may tip a rounding.
        assert_all_near(got, want, 3e-3)
    elif is_sum and world.kind == "distributed":
        assert_all_near(got, want, 2 * torch.finfo(xs[0].dtype).eps)
    else:
        assert_all_same(got, want)
    if name == "all_reduce":
        assert_all_same(got, got[:1] * world.size)


def beside_torch(group, x):
    ours = [getattr(ng.comm, name)(x, group=group) for name in NAMES]
    x = x.cpu()
    theirs = [x.clone(), *(torch.empty_like(out, device="cpu") for out in ours[1:4]), x.clone()]
    dist.all_reduce(theirs[0], group=group)
    dist.all_gather_into_tensor(theirs[1], x, group=group)
    dist.reduce_scatter_tensor(theirs[2], x, group=group)
    dist.all_to_all_single(theirs[3], x, group=group)
    dist.broadcast(theirs[4], group=group, group_src=0)
    return ours, theirs


@worlds(kernels=(1, 2, 3, 4, 6))
def test_the_kernels_give_what_torch_distributed_gives(world):
    integers = [(x.bfloat16().clamp(-20, 20),) for x in draw(world.size, 12, 64, dtype=torch.int32)]
    for ours, theirs in world.run(beside_torch, integers):
        assert_all_near(ours, theirs, 0)
    assert len(world.launches) == len(NAMES)


@EVERYWHERE
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_many_rounds_and_a_partial_tile(world, name, symmetric, device):
    rows = 5 if device.type == "cpu" else 300
    check(world, name, draw(world.size, world.size * rows, 4112), symmetric)


@worlds(kernels=(3,), streams=(6,))
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("name", "options"), [("all_reduce", {"op": "avg"}), ("broadcast", {"src": 1})])
def test_two_shots_of_an_odd_size(world, name, options, symmetric):
    check(world, name, draw(world.size, 175_001, dtype=torch.float32), symmetric, **options)


@worlds(kernels=(3,), distributed=(3,), streams=(8,))
@pytest.mark.parametrize("seed", range(8))
def test_any_dimensions_and_strides(world, seed):
    chance = random.Random(seed)
    shape = [chance.choice([1, 3, 8, 16]) for _ in range(3)]
    name, (first, second) = NAMES[1 + seed % 3], (chance.randrange(-3, 3) for _ in range(2))
    shape[first] *= 1 if name == "all_gather" else world.size
    xs = draw(world.size, *shape[:2], 2 * shape[2], dtype=torch.float16)
    options = {"scatter_dim": first, "gather_dim": second} if name == "all_to_all" else {"dim": first}
    got = world.run(call_on_a_strided_view, [(x,) for x in xs], name=name, **options)
    assert_all_near(got, expected(name, [x[..., ::2] for x in xs], **options), 2e-3 * ("reduce" in name))


def call_on_a_strided_view(group, x, **options):
    return call(group, x[..., ::2], **options)


@ONE_OF_EACH
@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.int16, torch.complex128])
def test_any_dtype_can_be_moved(world, dtype):
    xs = draw(world.size, 3, 5, dtype=dtype)
    got = world.run(call, [(x,) for x in xs], name="all_gather", dim=1)
    assert got[0].dtype == dtype
    assert_same_bits(got[-1].view(torch.uint8), torch.cat(xs, 1).view(torch.uint8))


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("dtype", "op"),
    [(torch.float16, "max"), (torch.int64, "sum"), (torch.int32, "min"), (torch.float64, "avg")],
)
def test_other_reductions(world, dtype, op):
    xs = draw(world.size, 48, dtype=dtype)
    if op == "max":
        xs[0][3] = xs[-1][7] = torch.nan
    check(world, "all_reduce", xs, op=op)


@worlds(kernels=(3,), streams=(8,))
def test_sums_are_float32(world):
    xs = [torch.full((16,), 256.0 if rank == 0 else 1.0).bfloat16() for rank in range(world.size)]
    assert (world.run(call, [(x,) for x in xs], name="all_reduce")[0] >= 258).all()


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("name", "shape"), [*((name, (0, 4)) for name in NAMES), *((n, ()) for n in NAMES[:2])]
)
def test_nothing_and_scalars(world, name, shape):
    check(world, name, draw(world.size, *shape, dtype=torch.float32))


@worlds(kernels=(3,), distributed=(3,), streams=(2, 3, 8))
@pytest.mark.parametrize(
    ("name", "wire", "options"),
    [
        ("all_reduce", "int8", {"op": "avg"}),
        ("all_reduce", "fp8", {}),
        ("reduce_scatter", "fp8", {}),
        ("all_gather", "fp8", {}),
        ("all_to_all", "mxfp8", {"scatter_dim": 1}),
    ],
)
def test_wires_round_as_their_formats_do(world, name, wire, options, device):
    rows = 3 if device.type == "cpu" else 100
    xs = draw(world.size, world.size * rows, world.size * 1040)
    check(world, name, [x * 2.0**-30 for x in xs], wire=wire, **options)


@ONE_OF_EACH
@pytest.mark.parametrize("wire", ["int8", "fp8", "mxfp8"])
def test_on_a_wire_zeros_stay_zeros_and_nan_stays_in_its_block(world, wire):
    xs = draw(world.size, 4, 128)
    for x in xs:
        x[0] = 0
    xs[0][1, 5], xs[1][2, 5] = torch.nan, torch.inf
    got = world.run(call, [(x,) for x in xs], name="all_reduce", wire=wire)[0]
    assert not got[0].any()
    assert got[1:3, :32].isnan().all()
    assert got[3].isfinite().all()


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("all_reduce", {"op": "avg"}),
        ("all_reduce", {"op": "max"}),
        ("all_gather", {"dim": 1}),
        ("reduce_scatter", {"op": "min", "dim": 1}),
        ("all_to_all", {"gather_dim": 1}),
        ("broadcast", {"src": 1}),
    ],
)
def test_gradients_are_those_of_the_summed_losses(world, name, options):
    # Rounded, so that the largest are often tied.
    xs = [x.round().requires_grad_() for x in draw(world.size, 8, 16, dtype=torch.float32)]
    want = expected(name, xs, **options)
    grads = draw(world.size, *want[0].shape, dtype=torch.float32, seed=1)
    inputs = [({"x": x}, [grad]) for x, grad in zip(xs, grads, strict=True)]
    got = world.run(call_and_differentiate, inputs, name=name, **options)
    assert_all_near([dx for _, dx in got], torch.autograd.grad(want, xs, grads, materialize_grads=True), 1e-6)


@ONE_OF_EACH
def test_a_gradient_crosses_the_same_wire(world):
    xs, grads = draw(world.size, 1, 128), draw(world.size, world.size, 128, seed=1)
    inputs = [({"x": x}, [grad]) for x, grad in zip(xs, grads, strict=True)]
    got = world.run(call_and_differentiate, inputs, name="all_gather", wire="fp8")
    assert_all_near([dx for _, dx in got], expected("reduce_scatter", grads, wire="fp8"), 3e-3)


@ONE_OF_EACH
def test_a_float16_average_and_its_gradient_do_not_overflow(world):
    x = torch.full((16,), 40_000, dtype=torch.float16)
    got = world.run(call_and_differentiate, [({"x": x}, [x])] * world.size, name="all_reduce", op="avg")
    assert_all_same(got[0], [x, x])
