"""The microscaled casts against what torchao and MSLK give, bit for bit."""

import pytest
import torch
import torch.nn.functional as F

import narrowgauge as ng
from support import golden
from support.compare import assert_same_bits

each_layout = pytest.mark.parametrize("transposed", [False, True], ids=["as_recorded", "transposed"])


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu()


def check(case, format, device, *, dim=-1, transposed=False, **options):
    """Zero lines change no other, and widen the odd cases to what Hopper's own kernel takes."""
    x, want = (case["x"], case["data"]) if dim == -1 else (case["x"].mT, case["data"].mT)
    care = case.get("data_care", torch.full_like(case["data"], 255))
    lines = x.shape[-2]

    def cast(x, **more):
        if (dim == -2) == transposed:
            return ng.quantize(x.contiguous().to(device), format, **options, **more)
        return ng.quantize(x.mT.contiguous().to(device), format, dim=-2, **options, **more).mT

    q = cast(F.pad(x, (0, 0, 0, -lines % 16)))
    assert not ((as_bytes(q.data)[..., :lines, :] ^ want) & (care if dim == -1 else care.mT)).any()
    assert not ((as_bytes(q.scale)[..., :lines, :] ^ case["scale"]) & case.get("scale_care", 255)).any()
    if "scale_blocked" in case:
        assert_same_bits(as_bytes(cast(x, swizzle=True).scale), case["scale_blocked"])
    return q


@pytest.mark.parametrize(
    ("rule", "name", "case"),
    [
        pytest.param(rule, *case.values, marks=case.marks, id=f"{rule}-{case.id}")
        for rule in ("floor", "rceil")
        for case in golden.cases(f"formats/mxfp8_{rule}.npz")
    ],
)
def test_mxfp8(rule, name, case, backend, device):
    element, direction, _ = name.split("_")
    format = "mxfp8" if element == "e4m3" else "mxfp8_e5m2"
    check(case, format, device, dim=-1 if direction == "rows" else -2, rule=rule)


@each_layout
@pytest.mark.parametrize(("name", "case"), golden.cases("formats/mxfp4.npz"))
def test_mxfp4(name, case, transposed, backend, device):
    check(case, "mxfp4", device, transposed=transposed, rule=name.split("_")[0])


def given_scale(rule, case, device):
    value = case.get("global_scale", torch.ones(())).to(device)
    return {"rule": rule, "encode_scale" if rule == "mslk" else "decode_scale": value}


def assert_scale_is_computed_alike(rule, case, device, **options):
    """To the last two bits, where the peers differ among themselves."""
    got = ng.quantize(case["x"].to(device), "nvfp4", rule=rule, **options).decode_scale.cpu()
    want = 1 / case["global_scale"] if rule == "mslk" else case["global_scale"]
    torch.testing.assert_close(got, want, rtol=2**-22, atol=0)


@each_layout
@pytest.mark.parametrize(("name", "case"), golden.cases("formats/nvfp4.npz"))
def test_nvfp4(name, case, transposed, backend, device):
    rule, scaling, _ = name.split("_")
    check(case, "nvfp4", device, transposed=transposed, **given_scale(rule, case, device))
    if scaling == "dynamic":
        assert_scale_is_computed_alike(rule, case, device)


def assert_starts_with(buffer, want):
    """The peers leave room for different worst cases; what is not used is zero."""
    got, want = as_bytes(buffer).flatten(), want.flatten()
    assert_same_bits(got, F.pad(want, (0, len(got) - len(want))))
    assert len(got) >= len(want)


@pytest.mark.parametrize(("name", "case"), golden.cases("formats/nvfp4_grouped.npz"))
def test_stacked_nvfp4(name, case, backend, device):
    rule, x, offs = name.split("_")[0], case["x"].to(device), case["offs"].to(device)
    for swizzle in (False, True):
        q = ng.quantize(x, "nvfp4", offs=offs, swizzle=swizzle, **given_scale(rule, case, device))
        assert_same_bits(as_bytes(q.data), case["data"])
        assert_starts_with(q.scale, case["scale_blocked" if swizzle else "scale"])
    assert q.scale.shape == (len(x) + 128 * len(offs), case["scale_blocked"].shape[1])
    assert_scale_is_computed_alike(rule, case, device, offs=offs)


@pytest.mark.any_kernel
@pytest.mark.parametrize(("name", "case"), golden.cases("formats/swizzle.npz"))
def test_swizzled_scales(name, case, backend, device):
    # No cast gives the highest bytes, so the recorded ones are renamed, which moves none and keeps 0 for 0.
    rename = torch.cat([torch.zeros(1), torch.arange(255) % 240 + 1]).byte()
    scale, want = rename[case["scale"].long()], rename[case["scale_blocked"].long()]
    x = (256 * 2 ** (scale.double() - 127)).float().repeat_interleave(32, -1).to(device)
    offs = case["offs"].to(device) if "offs" in case else None
    if name.startswith("kgroups"):
        x = x.T.contiguous()
        q = ng.quantize(x, "mxfp8", dim=-2, offs=32 * offs, swizzle=True)
        assert q.scale.shape[0] == len(want)
    else:
        q = ng.quantize(x, "mxfp8", offs=offs, swizzle=True)
        assert q.scale.shape == want.shape
    assert_starts_with(q.scale, want)
    used = len(x) if offs is None else q.offs[-1]
    assert_same_bits(q.dequantize()[:used], x[:used])
    assert not q.dequantize()[used:].any()
