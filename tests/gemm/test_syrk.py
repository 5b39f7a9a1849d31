import collections
import itertools

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.core.backend import choose_backend
from narrowgauge.gemm.syrk import SyrkArgs, schedule, tiles, triangular_gemm
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.problems import gaussian


@pytest.fixture(autouse=True)
def gluon_at_any_size(request, monkeypatch):
    if "backend" in request.fixturenames:
        monkeypatch.setattr(tiles, "suits_pairs", lambda *_: True)


def integers(*shape, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-3, 4, shape, generator=generator).to(device, torch.bfloat16)


def symmetric_integers(*stack, size, device):
    c = integers(*stack, size, size, device=device, seed=1)
    return c + c.mT


def column_major(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.replayed
@pytest.mark.parametrize("layout", [torch.clone, column_major], ids=["rows", "columns"])
@given(
    stack=st.sampled_from([(), (2,)]), size=st.integers(1, 150), depth=st.integers(1, 140), adds=st.booleans()
)
@example(stack=(), size=4, depth=100, adds=True)
@example(stack=(), size=1, depth=64, adds=False)
@example(stack=(2, 1), size=63, depth=65, adds=True)
def test_small_integers_are_exact(layout, stack, size, depth, adds, backend, device):
    a, c = integers(*stack, size, depth, device=device), symmetric_integers(*stack, size=size, device=device)
    got = ng.syrk(layout(a), layout(c) if adds else None, alpha=3, beta=-5 * adds)
    assert got.is_contiguous()
    assert_same_bits(got + 0, (3 * a.double() @ a.double().mT - 5 * adds * c.double()).bfloat16() + 0)


@pytest.mark.large
@pytest.mark.parametrize("layout", [torch.clone, column_major], ids=["rows", "columns"])
@pytest.mark.parametrize(
    "shape",
    [
        *[(384, 520), (640, 64), (3, 768, 328), (900, 200)],
        # More tiles than SMs, which means nothing to the reference.
        *[pytest.param(shape, marks=pytest.mark.gpu) for shape in [(40, 1032, 72), (2440, 136)]],
    ],
)
def test_many_tiles_are_exact(shape, layout, backend, device):
    a, c = integers(*shape, device=device), symmetric_integers(*shape[:-2], size=shape[-2], device=device)
    assert_same_bits(ng.syrk(layout(a), c, beta=2) + 0, (a.float() @ a.float().mT + 2 * c).bfloat16() + 0)


def test_floats_are_exactly_symmetric_and_as_near_float64_as_torchs(backend, device):
    a = gaussian(200, 300, device=device)
    got, exact = ng.syrk(a), a.double() @ a.double().T
    assert_same_bits(got, got.T)
    assert_near(got, exact, 1.05 * ((a @ a.T - exact).norm() / exact.norm()).item())


def test_a_product_that_is_nearly_symmetric_becomes_exactly_so(backend, device):
    a = gaussian(2, 272, 48, device=device, dtype=torch.float16)
    b = a * (1 + gaussian(2, 272, 48, device=device, dtype=torch.float16, seed=1) / 1000)
    got = triangular_gemm(SyrkArgs(a, b, diagonal=100), backend)
    assert_same_bits(got, got.mT)
    assert_near(got, a.double() @ a.double().mT + 100 * torch.eye(272, device=device), 0.001)


@pytest.mark.any_kernel
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4)])
def test_any_size_may_be_zero(shape, backend, device):
    c = torch.ones(*shape[:-1], shape[-2], dtype=torch.bfloat16, device=device)
    assert_same_bits(ng.syrk(c.new_ones(shape), c, beta=2), 2 * c)


@pytest.mark.parametrize(
    "view", [lambda a: a[::2, 1::3], lambda a: a[1:, 1:], lambda a: a[0].expand(2, 9, -1)]
)
def test_any_strides(view, backend, device):
    a = view(integers(70, 70, device=device))
    assert_near(ng.syrk(a), (a.double() @ a.double().mT).bfloat16(), 0)


@pytest.mark.replayed
def test_a_nan_spoils_its_own_row_and_column_and_an_unused_c_nothing(backend, device):
    a = integers(70, 20, device=device)
    a[66, 3] = torch.nan
    spoilt = ng.syrk(a, a.new_full((70, 70), torch.nan)).isnan()
    assert spoilt[66].all()
    assert spoilt.sum() == 2 * 70 - 1


@triton.jit
def locate_all(out):
    tile = tl.program_id(0)
    row, first, second = schedule.locate_pair(tile, tl.load(out))
    tl.store(out + 1 + tile, (row * 64 + first) * 64 + second)


@pytest.mark.parametrize("blocks", [1, 2, 3, 4, 5, 6, 7, 18])
def test_pairs_cover_each_block_or_its_mirror_image_once(blocks, device):
    out = torch.full((1 + tiles.count_pairs(128 * blocks),), blocks, dtype=torch.int32, device=device)
    locate_all[(len(out) - 1,)](out)
    covered = collections.Counter(
        tuple(sorted((code // 4096, column)))
        for code in out[1:].tolist()
        for column in (code // 64 % 64, code % 64)
        if column < blocks
    )
    assert covered == dict.fromkeys(itertools.combinations_with_replacement(range(blocks), 2), 1)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [144, 272, 320, 512, 528, 768, 1040, 1408])
def test_a_product_reads_only_blocks_that_the_one_before_wrote(size, device, dirty_memory, monkeypatch):
    monkeypatch.setattr(tiles, "suits_pairs", lambda *_: True)
    x = integers(3, size, 16, device=device).clamp(-1, 1).half()
    gram = triangular_gemm(SyrkArgs(x, x, writes_lower=True), "hopper")
    assert gram.isnan().any()
    got = triangular_gemm(SyrkArgs(gram, gram, gram, 1 / 16, 2, reads_lower=True), "hopper")
    exact = x.double() @ x.double().mT
    assert_same_bits(got + 0, (exact @ exact / 16 + 2 * exact).half() + 0)


@pytest.mark.hopper
@pytest.mark.parametrize(("size", "kernel"), [(1024, "portable_syrk_gemm"), (2048, "hopper_syrk_gemm")])
def test_large_products_take_the_gluon_kernel(size, kernel, device, launches):
    ng.syrk(integers(size, 64, device=device))
    assert launches == [kernel]


def test_gradients_eager_and_compiled(device):
    a, c = gaussian(2, 20, 30, device=device), symmetric_integers(2, size=20, device=device)

    def differentiate(function, dtype=torch.bfloat16):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (a, c)]
        out = function(*leaves, alpha=0.5, beta=3)
        return out, *torch.autograd.grad(out, leaves, gaussian(2, 20, 20, device=device, dtype=dtype, seed=2))

    got = differentiate(ng.syrk)
    assert_all_near(
        got, differentiate(lambda a, c, alpha, beta: alpha * a @ a.mT + beta * c, torch.float64), 0.005
    )
    assert_all_same(differentiate(torch.compile(ng.syrk, fullgraph=True, backend="aot_eager")), got)
    torch.library.opcheck(
        torch.ops.narrowgauge.syrk, (a.requires_grad_(), c, 0.5, 3.0, choose_backend(device))
    )


A = torch.ones(4, 6, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A.float(),), {}, TypeError, "a must be torch.bfloat16; got torch.float32"),
        ((A[0],), {}, ValueError, r"a must have shape \(..., N, K\); got \(6,\)"),
        ((A, A), {"beta": 1}, ValueError, r"c must have the result's shape, \(4, 4\); got \(4, 6\)"),
        ((A, A[:, :4].half()), {}, TypeError, "c must be torch.bfloat16; got torch.float16"),
        ((A, A[:, :4].to("meta")), {}, ValueError, "c must be on cpu"),
        ((A,), {"beta": 0.5}, ValueError, "must be 0 without one; got 0.5"),
        ((A,), {"alpha": A[0, 0]}, TypeError, "alpha must be a number; got Tensor"),
        ((A,), {"alpha": torch.nan}, ValueError, "alpha must be finite; got nan"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ng.syrk(*arguments, **options)
