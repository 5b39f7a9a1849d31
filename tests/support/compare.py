"""Comparisons that say where and by how much."""

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(got, want):
    """Bit for bit, except that any NaN equals any other."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.detach(), want.detach().to(got.device)
    bits = _BITS[got.element_size()]
    wrong = (got.view(bits) != want.view(bits)) & ~(got.float().isnan() & want.float().isnan())
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} differ; "
            f"at {first}, {got[first].item()} != {want[first].item()}"
        )


def assert_all_same(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        assert_same_bits(got, want)


def assert_all_near(results, wanted, tolerance):
    for got, want in zip(results, wanted, strict=True):
        assert_near(got, want, tolerance)


def assert_same_cast(got, want):
    """Two `Quantized` are the same in every field and every byte."""
    assert (got.format, got.dim, got.swizzled) == (want.format, want.dim, want.swizzled)
    for field in ("data", "scale", "offs", "decode_scale"):
        parts = getattr(got, field), getattr(want, field)
        if parts[0] is None or parts[1] is None:
            assert parts[0] is parts[1], field
        else:
            assert parts[0].dtype == parts[1].dtype, field
            assert_same_bits(*(part.view(torch.uint8) if part.itemsize == 1 else part for part in parts))


def assert_near(got, want, tolerance):
    """The norm of the error is within `tolerance` of the norm. NaN never passes."""
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double().to(got.device)
    error, norm = (got - want).norm().item(), want.norm().item()
    assert error <= tolerance * norm, f"error {error:.3g} against norm {norm:.3g}, over {tolerance:.3g} of it"


def limit_near_two():
    """A clamp's limit that no bfloat16 equals, at which torch's gradient is also the exact one.

    torch rounds it to 2, where 2.11 passes the gradient on and 2.16 does not.
    """
    return 2.001 if torch.func.grad(lambda x: x.clamp(max=2))(torch.tensor(2.0)) else 1.999
