import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.core.formats import FP8_RULES
from narrowgauge.core.operand import empty_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.quant.blockwise.cast import cast_fp8
from narrowgauge.runtime.context import watching_launches
from support.compare import assert_near, assert_same_bits, assert_same_cast
from support.problems import ends_of, gaussian
from support.replaying import planning_on

FORMATS = ["fp8_1x128", "fp8_128x128"]
each_format = pytest.mark.parametrize("format", FORMATS)
each_dim = pytest.mark.parametrize("dim", [-1, -2])
each_rule = pytest.mark.parametrize("rule", FP8_RULES)


def assert_matches_cpu_reference(x, format, **options):
    got = ng.quantize(x, format, **options)
    with ng.backend("reference"):
        want = ng.quantize(x.cpu(), format, **options)
    assert_same_bits(got.data.view(torch.uint8), want.data.view(torch.uint8))
    assert_same_bits(got.scale, want.scale)
    return got


@each_format
@each_dim
@given(stack=st.sampled_from([(), (2,), (2, 2)]), rows=st.integers(2, 260), columns=st.integers(1, 17))
def test_any_shape_matches_the_reference_and_decodes_closely(
    format, dim, stack, rows, columns, backend, device
):
    x = gaussian(*stack, rows, 16 * columns, device=device)
    q = assert_matches_cpu_reference(x, format, dim=dim)
    assert q.data.shape == x.shape
    assert (q.data if dim == -1 else q.data.mT).is_contiguous()
    assert_near(q.dequantize(), x, 0.04)


@pytest.mark.any_kernel
@each_dim
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[::2, 1::3],
        lambda x: x[:, 1:145],
        lambda x: x[:, :131],
        lambda x: x[0].expand(3, -1),
    ],
    ids=["transposed", "strided", "unaligned", "odd", "broadcast"],
)
def test_any_strides_match_the_reference(view, dim, backend, device):
    assert_matches_cpu_reference(view(gaussian(140, 160, device=device)), "fp8_1x128", dim=dim)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each_rule
def test_every_16_bit_value_matches_the_reference(dtype, rule, backend, device):
    x = torch.arange(2**16, device=device).short().view(dtype).view(512, 128)
    assert_matches_cpu_reference(x, "fp8_1x128", rule=rule)


@each_format
def test_dim_minus_2_is_the_cast_of_the_transpose(format, backend, device):
    x = gaussian(144, 272, device=device)
    columns, rows = ng.quantize(x, format, dim=0), ng.quantize(x.T.contiguous(), format, dim=1)
    assert_same_bits(columns.data.T, rows.data)
    assert_same_bits(columns.scale, rows.scale)


@pytest.mark.any_kernel
@pytest.mark.parametrize(
    ("shape", "format", "dim", "scale_shape"),
    [
        ((0, 200), "fp8_1x128", -1, (0, 2)),
        ((0, 200), "fp8_1x128", -2, (200, 0)),
        ((5, 0), "fp8_128x128", -1, (1, 0)),
        ((0, 3, 4), "fp8_128x128", -2, (0, 1, 1)),
        ((129,), "fp8_1x128", -1, (2,)),
    ],
)
@pytest.mark.parametrize("swizzle", [False, True])
def test_empty_and_one_dimensional_tensors(shape, format, dim, scale_shape, swizzle, backend, device):
    x = torch.full(shape, 448.0, device=device)
    q = ng.quantize(x, format, dim=dim, swizzle=swizzle)
    assert swizzle or q.scale.shape == scale_shape
    assert torch.equal(q.dequantize(), x)


@each_format
@given(sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4), tail=st.integers(0, 140))
@example(sizes=[1, 31, 33, 127, 129], tail=0)
def test_groups_are_cast_as_if_alone_and_padded_with_zeros(format, sizes, tail, backend, device):
    x = gaussian(sum(sizes) + tail, 48, device=device)
    x[: sizes[0]] *= 1e4
    x[sum(sizes) :] = torch.nan
    q = ng.quantize(x, format, dim=-2, offs=ends_of(sizes, device))

    padded = [-(-size // 128) * 128 for size in sizes]
    assert q.offs.tolist() == list(itertools.accumulate(padded))
    parts = [F.pad(part, (0, 0, 0, -len(part) % 128)) for part in x[: sum(sizes)].cpu().split(sizes)]
    with ng.backend("reference"):
        want = ng.quantize(F.pad(torch.cat(parts), (0, 0, 0, len(q.data) - sum(padded))), format, dim=-2)
    assert_same_bits(q.data, want.data)
    assert_same_bits(q.scale, want.scale)


def test_rows_past_the_last_offset_are_cast_as_zeros(backend, device):
    x = gaussian(300, 128, device=device)
    x[170:] = torch.nan
    offs = ends_of([70, 100], device)
    q = ng.quantize(x, "fp8_1x128", offs=offs)
    assert torch.equal(q.offs, offs)
    assert_same_bits(q.dequantize(), ng.quantize(x.nan_to_num(), "fp8_1x128").dequantize())


@pytest.mark.parametrize("height", [1, 128])
def test_one_launch_writes_both_orientations(height, backend, device, launches):
    x, offs = gaussian(300, 256, device=device), ends_of([70, 0, 200], device)
    blocks = plan_blocks(offs, 300, backend)
    rows, columns = (
        empty_blockwise(x, 1, 300, 256, 1),
        empty_blockwise(x, 1, 256, blocks.capacity * 128, height),
    )
    before = len(launches)
    cast_fp8(x, rows, columns, backend=backend, blocks=blocks)
    assert len(launches) - before == (backend != "reference")

    for panels, dim in ((rows, -1), (columns, -2)):
        want = ng.quantize(x, f"fp8_{panels.height}x128", dim=dim, offs=offs)
        assert_same_bits(
            panels.data[:, 0].transpose(0, 1).flatten(1), want.data if dim == -1 else want.data.T
        )
        assert_same_bits(panels.scale[:, 0].T, want.scale)


@each_format
@each_rule
def test_zero_blocks_have_zero_codes_and_finite_scales(format, rule, backend, device):
    x = torch.zeros(256, 256, dtype=torch.bfloat16, device=device)
    x[3, 200] = 1
    q = ng.quantize(x, format, rule=rule)
    assert q.scale.isfinite().all()
    assert q.data.view(torch.uint8).count_nonzero() == 1
    assert torch.equal(q.dequantize(torch.bfloat16), x)


@each_format
@each_rule
def test_tiny_blocks_stay_finite(format, rule, backend, device):
    rows = 2048 if device.type == "cuda" or backend == "reference" else 128
    magnitudes = torch.logspace(-40, -35, rows, dtype=torch.float64, device=device)[:, None]
    x = (gaussian(rows, 1024, device=device).sign() * magnitudes).bfloat16()
    assert assert_matches_cpu_reference(x, format, rule=rule).dequantize().isfinite().all()


@each_rule
@each_dim
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_inf_stay_in_their_block(poison, dim, rule, backend, device):
    x = torch.ones(16, 256, device=device)
    x[0, 3] = poison
    q = assert_matches_cpu_reference(x if dim == -1 else x.T.contiguous(), "fp8_1x128", dim=dim, rule=rule)
    values = q.dequantize() if dim == -1 else q.dequantize().T
    assert not values[0, 3].isfinite()
    assert_near(values[0, 128:], x[0, 128:], 1e-6)
    assert_near(values[1:], x[1:], 1e-6)


@each_rule
def test_an_amax_one_ulp_above_a_scale_threshold(rule, backend, device):
    x = torch.ones(16, 128, device=device)
    x[:, 3] = torch.nextafter(448 * 2.0 ** torch.arange(16), torch.tensor(torch.inf))
    assert_near(assert_matches_cpu_reference(x, "fp8_1x128", rule=rule).dequantize()[:, 3], x[:, 3], 1e-6)


@each_format
@each_dim
def test_swizzled_scales_have_torchs_layout_and_the_same_meaning(format, dim, device):
    x = gaussian(256, 640, device=device)
    x = x if dim == -1 else x.T
    q = ng.quantize(x, format, dim=dim, swizzle=True)
    assert (q.scale.shape, q.scale.stride()) == (
        ((256, 5), (1, 256)) if format == "fp8_1x128" else ((8, 2), (1, 8))
    )
    assert torch.equal(q.dequantize(), ng.quantize(x, format, dim=dim).dequantize())


@pytest.mark.hopper
@each_format
def test_torchs_scaled_mm_takes_swizzled_scales(format, device):
    a = ng.quantize(gaussian(256, 640, device=device), "fp8_1x128", swizzle=True)
    b = ng.quantize(gaussian(640, 384, device=device, seed=1), format, dim=-2, swizzle=True)
    kinds = {"fp8_1x128": F.ScalingType.BlockWise1x128, "fp8_128x128": F.ScalingType.BlockWise128x128}
    got = F.scaled_mm(a.data, b.data, a.scale, kinds["fp8_1x128"], b.scale, kinds[format])
    assert_near(got, a.dequantize().double() @ b.dequantize().double(), 0.003)


@pytest.mark.parametrize(("height", "dim", "grouped"), [(1, -1, False), (1, -2, True), (128, -2, False)])
def test_opcheck(height, dim, grouped, device):
    from narrowgauge.core.backend import choose_backend

    offs = ends_of([30, 140], device) if grouped else None
    arguments = (gaussian(200, 144, device=device), offs, height, dim, "torchao", choose_backend(device))
    torch.library.opcheck(torch.ops.narrowgauge.quantize_fp8, arguments)


def test_compiles_as_one_graph(device):
    def round_trip(x, offs):
        return ng.quantize(x, "fp8_128x128", dim=-2, offs=offs, swizzle=True).dequantize()

    x, offs = gaussian(200, 144, device=device), ends_of([30, 140], device)
    assert torch.equal(
        torch.compile(round_trip, fullgraph=True, backend="aot_eager")(x, offs), round_trip(x, offs)
    )


X, OFFS = torch.ones(4, 128), torch.tensor([2, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        ([1.0], "fp8_1x128", {}, TypeError, "x must be a tensor; got list"),
        (X.double(), "fp8_1x128", {}, TypeError, "torch.float32; got torch.float64"),
        (
            X,
            "fp8",
            {},
            ValueError,
            "'fp8_1x128', 'fp8_128x128', 'mxfp8', 'mxfp8_e5m2', 'mxfp4', 'nvfp4'; got 'fp8'",
        ),
        (
            X,
            "fp8_1x128",
            {"rule": "floor"},
            ValueError,
            "'torchao', 'deepgemm', 'ue8m0', 'divide'; got 'floor'",
        ),
        (X, "fp8_1x128", {"dim": 2}, ValueError, "dim must be the int -1 or -2; got 2"),
        (X[0], "fp8_128x128", {}, ValueError, r"2 or more dimensions; got shape \(128,\)"),
        (X[0, 0], "fp8_1x128", {}, ValueError, r"1 or more dimensions; got shape \(\)"),
        (X, "fp8_1x128", {"decode_scale": X[0, 0]}, ValueError, "no tensor-wide scale"),
        (X[None], "fp8_1x128", {"offs": OFFS}, ValueError, r"shape \(M, K\); got \(1, 4, 128\)"),
        (X, "fp8_128x128", {"offs": OFFS}, ValueError, "with offs it needs dim=-2"),
        (X, "fp8_1x128", {"offs": OFFS + 1}, ValueError, r"the 4 rows; got offs\[1\] = 5"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(x, format, options, error, message):
    with pytest.raises(error, match=message):
        ng.quantize(x, format, **options)


@pytest.mark.parametrize(("dim", "ends"), [(-1, None), (-1, [3, 40]), (-2, [3, 40])])
def test_a_repeated_cast_is_replayed(dim, ends, device):
    x, replayed = torch.ones(40, 128, device=device), []
    offs = ends and torch.tensor(ends, dtype=torch.int32, device=device)
    with ng.backend("triton"), planning_on(device):
        first, _ = (ng.quantize(x, "fp8_1x128", dim=dim, offs=offs) for _ in range(2))
        with watching_launches(lambda launched: replayed.append(launched.is_replayed)):
            assert_same_cast(ng.quantize(x, "fp8_1x128", dim=dim, offs=offs), first)
    assert set(replayed) == {True}
