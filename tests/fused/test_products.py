import pytest
import torch

import narrowgauge as ng
from support.collectives import call, call_and_differentiate, draw
from support.compare import assert_all_near, assert_all_same
from support.ranks import own_device, worlds

NAMES = ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
IS_HOPPER = own_device().type == "cuda" and torch.cuda.get_device_capability() == (9, 0)


def exact(name, lefts, rights):
    if name == "all_gather_matmul":
        return [torch.cat(lefts).double() @ b.double() for b in rights]
    total = sum(a.double() @ b.double() for a, b in zip(lefts, rights, strict=True))
    return total.tensor_split(len(lefts)) if name == "matmul_reduce_scatter" else [total] * len(lefts)


def operands(ranks, name, shard, depth, columns, dtype=torch.bfloat16):
    rows = shard if name == "all_gather_matmul" else ranks * shard
    return draw(ranks, rows, depth, dtype=dtype), draw(ranks, depth, columns, dtype=dtype, seed=1)


def check(world, name, lefts, rights, tolerance=4e-3, **options):
    got = world.run(call, list(zip(lefts, rights, strict=True)), name=name, **options)
    assert_all_near(got, exact(name, lefts, rights), tolerance)
    assert got[0].dtype == lefts[0].dtype
    if name == "matmul_all_reduce":
        assert_all_same(got, got[:1] * world.size)
    return got


@worlds(kernels=(2, 3, 4), distributed=(3,), streams=(2, 3, 4, 8))
@pytest.mark.parametrize("name", NAMES)
def test_several_waves_of_partial_tiles(world, name, device):
    sizes = (70, 48, 144) if device.type == "cpu" else (600, 288, 2064)
    check(world, name, *operands(world.size, name, *sizes))
    if name == "all_gather_matmul":
        kernels = {"hopper_gather_gemm" if IS_HOPPER else "portable_gather"}
    else:
        kernels = {"hopper_gemm_reduce" if IS_HOPPER else "portable_gemm_reduce"}
    assert set(world.launches[:1]) == (set() if world.kind == "distributed" else kernels)


def call_portable(group, *inputs, **options):
    with ng.backend("triton"):
        return call(group, *inputs, **options)


@worlds(streams=(3,))
@pytest.mark.parametrize("name", NAMES[1:])
def test_the_portable_kernel_on_a_gpu(world, name):
    lefts, rights = operands(world.size, name, 600, 272, 2064)
    got = world.run(call_portable, list(zip(lefts, rights, strict=True)), name=name)
    assert_all_near(got, exact(name, lefts, rights), 4e-3)
    assert world.launches == ["portable_gemm_reduce"]


@worlds(kernels=(2,), distributed=(2,), streams=(2, 8))
@pytest.mark.parametrize("depth", [200, 256])
def test_fp8_gathers_and_multiplies_the_narrow_rows(world, depth, device):
    sizes = (70, depth, 130) if device.type == "cpu" else (1100, depth, 2064)
    lefts, rights = operands(world.size, NAMES[0], *sizes)
    got = check(world, NAMES[0], lefts, rights, 0.045, recipe="fp8")
    rounded = [ng.quantize(a, "fp8_1x128").dequantize() for a in lefts]
    assert_all_near(
        got, exact(NAMES[0], rounded, [ng.quantize(b, "fp8_128x128").dequantize() for b in rights]), 3e-3
    )
    if world.kind != "distributed":
        assert {"portable_gather", "hopper_gather_gemm" if IS_HOPPER else "portable_gemm"} <= set(
            world.launches
        )


@worlds(kernels=(2,), streams=(2,))
def test_a_symmetric_a_and_a_column_major_b(world):
    lefts, rights = operands(world.size, NAMES[0], 130, 64, 40, torch.float16)
    check(world, NAMES[0], lefts, [b.T.contiguous().T for b in rights], symmetric=True)


@worlds(kernels=(3,), distributed=(3,), streams=(3,))
def test_ranks_may_differ_in_what_only_they_need(world):
    lefts, rights = draw(3, 201, 21), draw(3, 21, 9, seed=1)
    depths = (21, 0, 5)
    check(
        world,
        NAMES[2],
        [a[:, :k] for a, k in zip(lefts, depths, strict=True)],
        [b[:k] for b, k in zip(rights, depths, strict=True)],
    )
    lefts, rights = draw(3, 20, 32), draw(3, 32, 9, seed=1)
    check(world, NAMES[0], lefts, [b[:, :n] for b, n in zip(rights, (9, 0, 8), strict=True)])


@worlds(kernels=(2,), distributed=(2,), streams=(2,))
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), (NAMES[0], {"recipe": "fp8"})]
)
@pytest.mark.parametrize("sizes", [(0, 16, 8), (2, 0, 8), (2, 16, 0)])
def test_any_size_may_be_zero(world, name, options, sizes):
    check(world, name, *operands(world.size, name, *sizes), **options)


@worlds(kernels=(2,), distributed=(2,), streams=(4,))
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), (NAMES[0], {"recipe": "fp8"})]
)
def test_gradients_with_leading_dimensions(world, name, options):
    lefts = [a.requires_grad_() for a in draw(world.size, 8 * world.size, 8, 32)]
    rights = [b.requires_grad_() for b in draw(world.size, 32, 48, seed=1)]
    want = exact(name, lefts, rights)
    grads = draw(world.size, *want[0].shape, seed=2)
    inputs = [({"a": a, "b": b}, [grad]) for a, b, grad in zip(lefts, rights, grads, strict=True)]
    out, da, db = zip(*world.run(call_and_differentiate, inputs, name=name, **options), strict=True)
    wanted = torch.autograd.grad(want, lefts + rights, [grad.double() for grad in grads])
    assert_all_near([*out, *da, *db], [*want, *wanted], 0.045 if options else 6e-3)


@worlds(kernels=(2,), streams=(2,))
def test_rows_that_the_ranks_do_not_divide_are_reduced_afterwards(world):
    check(world, NAMES[2], draw(2, 201, 32), draw(2, 32, 16, seed=1))
    assert world.launches == ["portable_reduce"]


@worlds(streams=(8,))
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), (NAMES[0], {"recipe": "fp8"})]
)
def test_deep_products_whose_blocks_keep_pace(world, name, options):
    check(world, name, *operands(world.size, name, 40, 4096, 2064), 0.045 if options else 4e-3, **options)
