import pytest
import torch

from narrowgauge.suite import Rules
from narrowgauge.suite.judge import comparing
from narrowgauge.suite.judge.comparing import Expected, Mismatch

INF, NAN = float("inf"), float("nan")


def compare(got, truth, dtype=None, before=None, tolerance=None):
    expected = Expected(truth if dtype is None else truth.to(dtype), truth, {0: before})
    return comparing.compare(got, expected, Rules(tolerances={} if tolerance is None else {0: tolerance}))


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tolerance", [None, 0.04])
def test_a_wrong_row_cannot_hide_in_a_large_tensor(tolerance, monkeypatch):
    monkeypatch.setattr(comparing, "_SLAB", 2**18)
    truth = normal(8192, 128)
    got = truth.bfloat16()
    assert 0 < compare(got, truth, torch.bfloat16, tolerance=tolerance) < 0.6
    got[7000] = 0
    with pytest.raises(Mismatch, match=r"at \[7000, "):
        compare(got, truth, torch.bfloat16, tolerance=tolerance)


def test_one_wrong_element_and_a_small_bias_are_caught():
    truth = normal(1024, 1024)
    got = truth.bfloat16()
    got[5, 9] += 0.25
    with pytest.raises(Mismatch, match=r"largest magnitude.*\[5, 9\]"):
        compare(got, truth, torch.bfloat16)
    with pytest.raises(Mismatch, match="norm"):
        compare((truth * 1.01).bfloat16(), truth, torch.bfloat16)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_errors_are_relative_to_the_scale(scale):
    truth = scale * normal(100)
    compare((truth * (1 + 1e-6)).float(), truth, torch.float32)
    with pytest.raises(Mismatch):
        compare((truth * (1 + 1e-4)).float(), truth, torch.float32)


def test_an_update_is_judged_as_a_difference():
    old = normal(1000)
    truth = old + 1e-6 * old.flip(0)
    compare(old.float(), truth, torch.float32)
    compare(truth.float(), truth, torch.float32, before=old)
    with pytest.raises(Mismatch, match="update"):
        compare(old.float(), truth, torch.float32, before=old)


def test_fp8_may_not_be_truncated():
    truth = 100 * normal(1000).clamp(-4, 4)
    nearest = truth.to(torch.float8_e4m3fn)
    compare(nearest.clone(), nearest)
    truncated = (nearest.view(torch.uint8) - (nearest.double().abs() > truth.abs()).byte()).view(
        nearest.dtype
    )
    with pytest.raises(Mismatch):
        compare(truncated, nearest)


def t(*values, **options):
    return torch.tensor(values, **options)


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        (t(1, -INF), None, [t(1, INF), t(1, -1e38), t(1, NAN), t(2, -INF), t(-INF, -INF)]),
        (t(0.0, 0), t(-0.0, 0), [t(0, 1e-38), t(0.0), t(0, 0), t(0.0, 0, device="meta"), [0.0, 0.0], None]),
        (t(2**60 + 1), None, [t(2**60)]),
        (t(True, False), None, [t(True, True)]),
        (t(1 + 2j), t(1 - 2j).conj(), [t(1 + 0j), t(1 - 2j)]),
        ((t(1), [t(2), 3]), [t(1), (t(2), 3)], [t(1), (t(1),), (t(1), [t(2), 4]), (t(1), [t(2), t(3)])]),
        (
            {"a": 0.1, "b": None},
            {"b": None, "a": 0.1 + 1e-9},
            [{"a": 0.1}, {"a": 0.11, "b": None}, [0.1, None]],
        ),
    ],
)
def test_special_values_and_containers(truth, right, wrong):
    compare(truth if right is None else right, truth)
    for got in wrong:
        with pytest.raises(Mismatch):
            compare(got, truth)


def test_nan_never_passes():
    with pytest.raises(Mismatch, match="NaN"):
        compare(t(NAN), t(NAN))
