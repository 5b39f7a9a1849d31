"""The path through torch's own grouped GEMM, with a stand-in for the one call that needs a Blackwell card."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import narrowgauge as ng
from narrowgauge.gemm import blackwell
from support.compare import assert_near
from support.problems import Problem

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decode(data, flat_scales, length):
    """One matrix, by FP4's table and the tensor cores' order of scales. Also returns the scales not used."""
    codes = data.view(torch.uint8).long()
    values = (
        data.float()
        if data.dtype == torch.float8_e4m3fn
        else E2M1[torch.stack([codes & 15, codes >> 4], -1)].flatten(1)
    )
    rows, blocks = len(values), values.shape[1] // length
    bands, atoms = -(-rows // 128), -(-blocks // 4)
    used = bands * atoms * 512
    scales = flat_scales[:used].float().view(bands, atoms, 32, 4, 4).permute(0, 3, 2, 1, 4)
    scales = scales.reshape(128 * bands, 4 * atoms)[:rows, :blocks]
    return values.double() * scales.repeat_interleave(length, 1), flat_scales[used:]


def check_as_torch_does(a, b, a_scales, a_kinds, b_scales, b_kinds, swizzles, offs):
    """torch's meta kernel knows MXFP8 only, so FP4 goes in as MXFP8 with the same scale shapes."""
    nvfp4 = a_scales[0].dtype == torch.float8_e4m3fn
    kinds = (
        [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise] if nvfp4 else [F.ScalingType.BlockWise1x32]
    )
    assert a_kinds == b_kinds == kinds
    assert swizzles == [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE][: len(kinds)]
    assert [scale.shape for scale in a_scales[1:] + b_scales[1:]] == [offs.shape] * 2 * nvfp4
    assert a.shape[-1] % 16 == b.shape[-1] % 16 == 0
    assert a.is_contiguous()
    assert b.mT.is_contiguous()
    assert len(a_scales[0]) >= len(a)
    stretch = (1 if a.dtype == torch.float8_e4m3fn else 2) * (2 if nvfp4 else 1)
    left, right = (
        torch.empty(*t.shape[:-1], t.shape[-1] * stretch, dtype=torch.float8_e4m3fn, device="meta")
        for t in (a, b.mT)
    )
    scales = [scales[0].view(torch.float8_e8m0fnu).to("meta") for scales in (a_scales, b_scales)]
    return torch._scaled_grouped_mm(left, right.mT, *scales, offs.to("meta"), out_dtype=torch.bfloat16)


@pytest.fixture
def calls(monkeypatch):
    made = []

    def scaled_grouped_mm(a, b, a_scales, a_kinds, b_scales, b_kinds, a_swizzles, b_swizzles, *, offs):
        assert a_swizzles == b_swizzles
        out = check_as_torch_does(a, b, a_scales, a_kinds, b_scales, b_kinds, a_swizzles, offs)
        # What no group covers is left unwritten.
        out = torch.full(out.shape, torch.nan, dtype=out.dtype)
        made.append(b.dim())
        length = 16 if len(a_scales) == 2 else 32
        a_rest, b_rest = a_scales[0].flatten(), b_scales[0].flatten()
        for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
            if b.dim() == 3:
                left, a_rest = decode(a[start:end], a_rest, length)
                right, b_rest = decode(b[group].T, b_rest, length)
                factor = a_scales[1][group] * b_scales[1][group] if length == 16 else 1
                out[start:end] = left @ right.T * factor
            elif end > start:
                assert (end - start) % length == 0
                left, a_rest = decode(a[:, start:end], a_rest, length)
                right, b_rest = decode(b.T[:, start:end], b_rest, length)
                out[group] = left @ right.T
        return out

    monkeypatch.setattr(F, "scaled_grouped_mm", scaled_grouped_mm)
    monkeypatch.setattr(blackwell, "is_available", lambda device, backend: True)
    return made


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("recipe", "ranks"), [("mxfp8", [3, 3, 2]), ("nvfp4", [3])])
def test_recipes_hand_torch_operands_that_it_reads_rightly(recipe, ranks, transposed, calls, monkeypatch):
    problem = Problem.draw([70, 0, 131, 1], 160, 144, "cpu", tail=9, transposed=transposed)
    results = problem.run(recipe=recipe)
    assert calls == ranks
    monkeypatch.undo()
    for got, want in zip(results, problem.run(recipe=recipe, exact=True), strict=True):
        assert_near(got, want, 3e-4)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("change", [None, "plain", "other groups", "float32", "odd width"])
def test_scaled_grouped_mm_goes_to_torch_only_with_what_torch_takes(format, change, calls):
    problem = Problem.draw([70, 0, 131], 160, 143 if change == "odd width" else 144, "cpu", tail=9)
    x_offs = problem.offs.clamp(min=75) if change == "other groups" else problem.offs
    qx = ng.quantize(problem.x, format, offs=x_offs, swizzle=change != "plain")
    qw = ng.quantize(problem.w, format, dim=-2, swizzle=True)
    got = ng.scaled_grouped_mm(
        qx,
        qw,
        problem.offs if change == "other groups" else qx.offs,
        out_dtype=torch.float32 if change == "float32" else torch.bfloat16,
    )
    assert calls == ([3] if change is None else [])
    assert_near(got, problem._replace(x=qx.dequantize(), w=qw.dequantize()).exact()[0], 0.002)


@pytest.mark.parametrize(
    ("arch", "backend", "available"),
    [
        (90, "hopper", False),
        (100, "triton", True),
        (103, "triton", True),
        (100, "reference", False),
        (120, "triton", False),
    ],
)
def test_only_compute_capability_10_has_it(arch, backend, available, monkeypatch):
    monkeypatch.setattr(blackwell, "capability", lambda device: arch)
    assert blackwell.is_available(torch.device("cuda", 0), backend) == available
