import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import narrowgauge as ng
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.operand import empty_micro
from narrowgauge.core.quantized import as_operand
from narrowgauge.quant.micro.cast import Job, cast_micro
from support.compare import assert_all_same, assert_near, assert_same_bits, assert_same_cast
from support.problems import ends_of, gaussian

ERRORS = {"mxfp8": 0.035, "mxfp8_e5m2": 0.07, "mxfp4": 0.15, "nvfp4": 0.12}
each_format = pytest.mark.parametrize("format", ERRORS)
# One of each block length, element width and kind of scale.
two_formats = pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
each_rule = pytest.mark.parametrize(
    ("format", "rule"), [(f, rule) for f in ERRORS for rule in FORMATS[f].rules]
)
each_dim = pytest.mark.parametrize("dim", [-1, -2])
each_layout = pytest.mark.parametrize("swizzle", [False, True], ids=["plain", "swizzled"])


def assert_matches_cpu_reference(x, format, **options):
    got = ng.quantize(x, format, **options)
    on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
    with ng.backend("reference"):
        assert_same_cast(got, ng.quantize(x.cpu(), format, **on_cpu))
    return got


@two_formats
@each_dim
@each_layout
@given(stack=st.sampled_from([(), (2,), (2, 2)]), lines=st.integers(1, 13), blocks=st.integers(1, 6))
def test_any_shape_matches_the_reference_and_decodes_closely(
    format, dim, swizzle, stack, lines, blocks, backend, device
):
    shape = (16 * lines, 32 * blocks)
    x = gaussian(*stack, *(shape if dim == -1 else shape[::-1]), device=device)
    q = assert_matches_cpu_reference(x, format, dim=dim, swizzle=swizzle)
    assert q.shape == x.shape
    assert (q.data if dim == -1 else q.data.mT).is_contiguous()
    assert_near(q.dequantize(), x, ERRORS[format])


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_matches_the_reference(dtype, format, rule, backend, device):
    values = torch.arange(2**16, device=device).short().view(dtype)
    options = {"rule": rule, "encode_scale": 1.0} if format == "nvfp4" else {"rule": rule}
    # As the largest of its block; among many binades; and under a scale of 1, so that it is rounded as it is.
    largest = FORMATS[format].element.largest
    unscaled = F.pad(values.clamp(-largest, largest).nan_to_num().view(-1, 8), (0, 8), value=largest)
    alone = F.pad(values[:, None], (0, 31)) if device.type == "cuda" or backend == "reference" else values
    x = torch.cat([part.flatten() for part in (alone, values.view(-1, 32, 128).mT, unscaled)])
    assert_matches_cpu_reference(x.view(-1, 128), format, **options)


@pytest.mark.any_kernel
@each_dim
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::2, 1::3], lambda x: x[:, 1:161], lambda x: x[0].expand(32, -1)],
    ids=["transposed", "strided", "unaligned", "broadcast"],
)
def test_any_strides_match_the_reference(view, dim, backend, device):
    assert_matches_cpu_reference(view(gaussian(192, 192, device=device)), "nvfp4", dim=dim, swizzle=True)


@pytest.mark.any_kernel
@two_formats
@each_layout
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((0, 64), -1), ((0, 5), -2), ((5, 0), -1), ((0, 3, 32), -1), ((96,), -1), ((32, 1), -2)],
)
def test_empty_and_thin_tensors(shape, dim, format, swizzle, backend, device):
    x = torch.full(shape, 3.0, device=device)
    q = assert_matches_cpu_reference(x, format, dim=dim, swizzle=swizzle)
    assert torch.equal(q.dequantize(torch.bfloat16), x.bfloat16())


@pytest.mark.replayed
@two_formats
@each_dim
@each_layout
@given(sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4), tail=st.integers(0, 140))
@example(sizes=[1, 31, 33, 127, 129], tail=0)
@example(sizes=[128, 0, 5, 123, 0], tail=1)
@example(sizes=[0, 0], tail=0)
def test_groups_are_cast_as_if_alone(format, dim, swizzle, sizes, tail, backend, device):
    x = gaussian(sum(sizes) + tail, 160, device=device)
    x[: sizes[0]] *= 1e4
    x[sum(sizes) :] = torch.nan
    q = assert_matches_cpu_reference(x, format, dim=dim, offs=ends_of(sizes, device), swizzle=swizzle)

    length = FORMATS[format].length if dim == -2 else 1
    parts = [F.pad(part, (0, 0, 0, -len(part) % length)) for part in x[: sum(sizes)].cpu().split(sizes)]
    assert q.offs.tolist() == list(itertools.accumulate(map(len, parts)))
    with ng.backend("reference"):
        alone = [ng.quantize(part, format, dim=dim, swizzle=swizzle) for part in parts]
    values = torch.cat([part.dequantize() for part in alone])
    assert_same_bits(q.dequantize(), F.pad(values, (0, 0, 0, q.shape[0] - len(values))))
    if swizzle:
        scales = torch.cat([part.scale.view(torch.uint8) for part in alone])
        assert_same_bits(
            q.scale.view(torch.uint8).flatten(), F.pad(scales, (0, q.scale.numel() - len(scales)))
        )


@pytest.mark.any_kernel
@each_dim
@pytest.mark.parametrize("groups", [0, 32, 33, 128, 129, 700])
def test_any_number_of_groups(groups, dim, backend, device):
    if groups > 33 and dim == -2 and backend != "reference" and device.type == "cpu":
        pytest.skip("too large for Triton's interpreter")
    sizes = torch.randint(-3, 4, (groups,), generator=torch.Generator().manual_seed(0)).clamp(min=0).tolist()
    x = gaussian(sum(sizes) + 3, 16, device=device)
    q = assert_matches_cpu_reference(x, "nvfp4", dim=dim, offs=ends_of(sizes, device), swizzle=True)
    assert q.decode_scale.shape == (groups,)


@pytest.mark.gpu
@each_dim
@pytest.mark.parametrize("ends", [[200, 100, 290], [-7, 150, 9999], [2**31 - 1, -(2**31), 5]])
def test_bad_offsets_on_a_gpu_are_clamped(ends, dim, backend, device):
    x, bad = gaussian(300, 160, device=device), torch.tensor(ends, dtype=torch.int32, device=device)
    got, want = (
        ng.quantize(x, "nvfp4", dim=dim, offs=offs, swizzle=True)
        for offs in (bad, bad.clamp(0, 300).cummax(0).values)
    )
    assert_same_bits(got.scale, want.scale)
    assert_same_bits(got.dequantize(), want.dequantize())


def test_stacked_nvfp4_is_one_kernel_and_perhaps_a_reduction(backend, device, launches):
    x, offs = gaussian(300, 64, device=device), ends_of([70, 0, 200], device)
    q = ng.quantize(x, "nvfp4", offs=offs, swizzle=True, rule="torchao")
    again = ng.quantize(x, "nvfp4", offs=offs, swizzle=True, rule="torchao", decode_scale=q.decode_scale)
    assert_same_cast(again, q)
    assert again.decode_scale.data_ptr() != q.decode_scale.data_ptr()
    cast = {"triton": "portable_micro_cast", "hopper": "hopper_micro_cast"}.get(backend)
    assert launches == (["reduce_amax", cast, cast] if cast else [])


@pytest.mark.gpu
@each_dim
@two_formats
def test_no_temporary_is_allocated(format, dim, device):
    x, offs = gaussian(4096, 2080, device=device), ends_of([70, 0, 4000], device)
    # Earlier tests' garbage would count, if it were freed during the call.
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    q = ng.quantize(x, format, dim=dim, offs=offs, swizzle=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < q.scale.nbytes / 16


@each_format
def test_one_launch_writes_both_orientations(format, backend, device, launches):
    x, offs, rule = gaussian(300, 160, device=device), ends_of([70, 0, 200], device), FORMATS[format].rules[0]
    casts = [empty_micro(x, x.shape, format, dim, 3, True) for dim in (-1, -2)]
    cast_micro(Job(x, *casts, rule, x.dtype, offs), backend)
    assert sum("cast" in name for name in launches) == (backend != "reference")
    with ng.backend("reference"):
        for got, dim in zip(casts, (-1, -2), strict=True):
            want = as_operand(ng.quantize(x, format, dim=dim, offs=offs, swizzle=True))
            assert_same_bits(got.data, want.data)
            assert_same_bits(got.scale, want.scale)


@pytest.mark.parametrize("rule", FORMATS["nvfp4"].rules)
def test_nvfp4_scales_stay_finite_on_zeros(rule, backend, device):
    x = gaussian(4, 128, 64, device=device) * 1e-3
    x[0, 0, :16] = 0
    before = ng.quantize(x, "nvfp4", rule=rule).dequantize()
    x[2] = 0
    q = assert_matches_cpu_reference(x, "nvfp4", rule=rule)
    assert q.decode_scale.isfinite().all()
    assert q.scale.float().isfinite().all()
    assert_same_bits(q.dequantize()[[0, 1, 3]], before[[0, 1, 3]])
    assert not q.dequantize()[2].any()


@pytest.mark.parametrize("rule", FORMATS["nvfp4"].rules)
def test_zeros_stay_zeros_under_extreme_given_scales(rule, backend, device):
    x = torch.zeros(4, 16, device=device)
    of_an_empty_group = ng.quantize(x, "nvfp4", offs=ends_of([0], device)).decode_scale
    for scale in ({"decode_scale": of_an_empty_group}, {"encode_scale": 3e38}):
        assert not assert_matches_cpu_reference(x, "nvfp4", rule=rule, **scale).dequantize().any()


@pytest.mark.parametrize("format", ["fp8_1x128", "nvfp4"])
def test_the_callers_offsets_may_be_refilled(format, backend, device):
    offs = ends_of([10, 54], device)
    q = ng.quantize(gaussian(64, 32, device=device), format, offs=offs, swizzle=True)
    offs.zero_()
    assert q.offs.tolist() == [10, 64]


def test_a_changing_float_scale_does_not_recompile_every_call(device):
    torch.compiler.reset()
    x = gaussian(4, 32, device=device)
    cast = torch.compile(ng.quantize, fullgraph=True, backend="aot_eager")
    for scale in [1.5**power for power in range(12)]:
        assert_same_cast(cast(x, "nvfp4", encode_scale=scale), ng.quantize(x, "nvfp4", encode_scale=scale))


@each_rule
def test_tiny_blocks_stay_finite(format, rule, backend, device):
    rows = 2048 if device.type == "cuda" or backend == "reference" else 32
    magnitudes = torch.logspace(-40, -35, rows, dtype=torch.float64, device=device)[:, None]
    x = (gaussian(rows, 1024, device=device).sign() * magnitudes).bfloat16()
    values = assert_matches_cpu_reference(x, format, rule=rule).dequantize()
    assert values.isfinite().all()
    assert_near(values[-1], x[-1], 0.25)


def test_all_256_e8m0_codes_decode(backend, device):
    scale = torch.arange(256, device=device).byte().view(torch.float8_e8m0fnu)[:, None]
    ones = torch.ones(256, 32, device=device).to(torch.float8_e4m3fn)
    q = ng.Quantized(data=ones, scale=scale, format="mxfp8")
    want = torch.tensor([2.0**power for power in range(-127, 128)] + [torch.nan])[:, None]
    assert_same_bits(q.dequantize(), want.expand(-1, 32))
    first = ng.quantize(torch.eye(32, device=device)[None], "mxfp8", dim=-2)
    product = ng.scaled_grouped_mm(q, first, ends_of([256], device), out_dtype=torch.float32)
    assert_same_bits(product, want.expand(-1, 32))


@pytest.mark.replayed
@each_rule
@each_dim
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_give_their_block_a_nan_scale_and_no_other(poison, dim, format, rule, backend, device):
    x, length = torch.ones(16, 64, device=device), FORMATS[format].length
    x[0, 3] = poison
    q = assert_matches_cpu_reference(x if dim == -1 else x.T.contiguous(), format, dim=dim, rule=rule)
    values = (q if dim == -1 else q.mT).dequantize(torch.bfloat16).flatten()
    assert q.scale.float().isnan().nonzero().tolist() == [[0, 0]]
    assert values[:length].isnan().all()
    assert (values[length:] == 1).all()


def test_under_a_given_nvfp4_scale_inf_saturates_as_in_torchao(backend, device):
    x = torch.full((1, 16), torch.inf, device=device)
    assert (ng.quantize(x, "nvfp4", decode_scale=0.5).dequantize() == 1344).all()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_an_amax_one_ulp_above_a_threshold_takes_the_next_scale(format, backend, device):
    threshold = FORMATS[format].element.largest * 2.0 ** torch.arange(-8, 8)
    x = torch.stack([threshold, torch.nextafter(threshold, torch.tensor(torch.inf))], 1)
    q = assert_matches_cpu_reference(x.repeat_interleave(32, 1).to(device), format)
    assert q.scale.view(torch.uint8).tolist() == [[code, code + 1] for code in range(119, 135)]


def test_the_padding_of_swizzled_scales_is_written_and_matters_to_nothing(backend, device):
    qx = ng.quantize(gaussian(5, 464, device=device), "nvfp4", swizzle=True)
    qw = ng.quantize(gaussian(1, 464, 16, device=device, seed=1), "nvfp4", dim=-2, swizzle=True)
    codes = qx.scale.view(torch.uint8)
    assert (codes.numel(), codes.count_nonzero()) == (128 * 32, 5 * 29)
    want = ng.scaled_grouped_mm(qx, qw, ends_of([5], device))
    codes[codes == 0] = 0x7F
    assert_same_bits(ng.scaled_grouped_mm(qx, qw, ends_of([5], device)), want)


@pytest.mark.parametrize(("format", "dim", "grouped"), [("mxfp8", -1, False), ("nvfp4", -2, True)])
def test_opcheck(format, dim, grouped, device):
    x, offs = gaussian(200, 160, device=device), ends_of([30, 140], device) if grouped else None
    options = ("encode_scale", format, dim, FORMATS[format].rules[0], True, False, choose_backend(device))
    torch.library.opcheck(torch.ops.narrowgauge.quantize_micro, (x, offs, None, None, *options))


@two_formats
def test_inductor_compiles_one_graph_with_eagers_bits(format, device):
    def cast(x, qw, offs):
        qx = ng.quantize(x, format, offs=offs, swizzle=True)
        return qx, qx.dequantize(), qw.dequantize(), ng.scaled_grouped_mm(qx, qw, offs)

    arguments = (
        gaussian(200, 160, device=device),
        ng.quantize(gaussian(2, 160, 48, device=device), format, dim=-2),
        ends_of([30, 140], device),
    )
    got, want = torch.compile(cast, fullgraph=True)(*arguments), cast(*arguments)
    assert_same_cast(got[0], want[0])
    assert_all_same(got[1:], want[1:])


X, OFFS = torch.ones(4, 64), torch.tensor([2, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("x", "format", "options", "error", "message"),
    [
        (X[:, :48], "mxfp8", {}, ValueError, r"multiple of 32 elements along dim -1; got shape \(4, 48\)"),
        (X, "nvfp4", {"dim": 0}, ValueError, "nvfp4 needs a multiple of 16 elements along dim -2"),
        (X, "mxfp4", {"rule": "mslk"}, ValueError, "'rceil', 'floor'; got 'mslk'"),
        (X, "nvfp4", {"rule": "floor"}, ValueError, "'mslk', 'torchao', 'four_over_six'; got 'floor'"),
        (X, "mxfp8", {"encode_scale": 1.0}, ValueError, "mxfp8 has no tensor-wide scale"),
        (X, "nvfp4", {"encode_scale": 1.0, "decode_scale": 1.0}, ValueError, "reciprocals; got both"),
        (X, "nvfp4", {"encode_scale": 0}, ValueError, "encode_scale must be positive"),
        (X, "nvfp4", {"decode_scale": X[0, 0] / 0}, ValueError, "must be positive and finite; got inf"),
        (X, "nvfp4", {"decode_scale": X[0, 0].double()}, TypeError, "torch.float32; got torch.float64"),
        (X, "nvfp4", {"decode_scale": X[0, 0].to("meta")}, ValueError, "must be on cpu.*got meta"),
        (X, "nvfp4", {"offs": OFFS, "encode_scale": X[0, :3]}, ValueError, r"shape \(2,\); got \(3,\)"),
        (X, "nvfp4", {"offs": OFFS.flip(0)}, ValueError, "never fall"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(x, format, options, error, message):
    with pytest.raises(error, match=message):
        ng.quantize(x, format, **options)
