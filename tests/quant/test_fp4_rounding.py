"""Four-over-six, stochastic rounding, and a second scale for each row."""

import pytest
import torch

import narrowgauge as ng
from support.compare import assert_near, assert_same_bits, assert_same_cast
from support.problems import ends_of, gaussian

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
fp4_formats = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])


def as_the_cpu_casts(x, format, **options):
    got = ng.quantize(x, format, **options)
    on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
    with ng.backend("reference"):
        assert_same_cast(got, ng.quantize(x.cpu(), format, **on_cpu))
    return got


def awkward(device):
    """Two matrices of more than a tile, with rows of very different sizes, zeros and a NaN."""
    x = gaussian(2, 160, 160, device=device) * torch.logspace(-6, 3, 160, device=device)[:, None].bfloat16()
    x[0, 3], x[1, 150, 7] = 0, torch.nan
    return x


def block_errors(q, x):
    return (q.dequantize(torch.float64) - x).unflatten(-1, (-1, 16)).square().sum(-1)


def test_four_over_six_keeps_the_better_of_its_two_scales():
    x = gaussian(256, 1024, device="cpu", dtype=torch.float32).double()
    q = ng.quantize(x.float(), "nvfp4", rule="four_over_six")
    second, blocks, errors = x.abs().max() / 1536, x.unflatten(-1, (-1, 16)).abs(), []
    assert q.decode_scale.item() == pytest.approx(second.item(), rel=1e-6)
    for largest in (4, 6):
        scale = (blocks.amax(-1, keepdim=True) / largest / second).to(torch.float8_e4m3fn).double() * second
        errors.append((blocks[..., None] - scale[..., None] * E2M1).abs().amin(-1).square().sum(-1))
    # Errors are compared on a grid, so a near tie may go either way.
    torch.testing.assert_close(block_errors(q, x), torch.minimum(*errors), rtol=0.04, atol=0)
    assert (
        block_errors(q, x).sum() / x.numel()
        < 7.8e-3
        < block_errors(ng.quantize(x.float(), "nvfp4"), x).mean() / 16
    )


@pytest.mark.replayed
@pytest.mark.any_kernel
@fp4_formats
@pytest.mark.parametrize("dim", [-1, -2])
def test_a_seed_gives_the_same_bits_on_every_back_end_and_in_every_layout(format, dim, backend, device):
    x, seed = awkward(device), 2**40 + 5
    q = as_the_cpu_casts(x, format, dim=dim, seed=seed)
    assert_same_cast(
        ng.quantize(x.mT.contiguous().mT, format, dim=dim, seed=torch.tensor([seed], device=device)), q
    )
    as_the_cpu_casts(x[0], format, dim=dim, seed=3, offs=ends_of([40, 0, 101], device), swizzle=True)
    assert not torch.equal(ng.quantize(x, format, dim=dim, seed=5).dequantize()[0], q.dequantize()[0])
    assert q.dequantize()[1, 150, 7].isnan()


@fp4_formats
def test_stochastic_rounding_is_unbiased_and_its_draws_are_independent(format):
    row, draws = gaussian(256, device="cpu", dtype=torch.float32), 4096
    over_rows = ng.quantize(row.expand(draws, -1), format, seed=1).dequantize()
    over_seeds = torch.stack([ng.quantize(row, format, seed=seed).dequantize() for seed in range(512)])
    for values in (over_rows, over_seeds):
        below, above = values.aminmax(dim=0)
        varies = above > below
        assert varies.float().mean() > 0.95
        assert ((values == below) | (values == above)).all()
        # In standard errors. Rounding to nearest would be off by dozens.
        spread = ((row - below) * (above - row) / len(values)).sqrt()
        assert ((values.mean(0) - row) / spread)[varies].square().mean() < 1.3
    errors = (over_rows - row)[:, over_rows.std(0) > 0.02]
    assert (errors.T.corrcoef() - torch.eye(errors.shape[1])).abs().max() < 6 / draws**0.5


@fp4_formats
def test_values_of_the_format_never_move(format):
    x = torch.cat([E2M1, -E2M1]).float().repeat(4096, 2)
    scale = {"decode_scale": 1.0} if format == "nvfp4" else {}
    assert_same_bits(ng.quantize(x, format, seed=7, **scale).dequantize(), x)


@pytest.mark.replayed
@pytest.mark.parametrize(
    "options", [{}, {"rule": "four_over_six", "swizzle": True}, {"rule": "torchao"}], ids=str
)
def test_each_row_is_cast_as_if_alone(options, backend, device):
    x = awkward(device)
    q = as_the_cpu_casts(x, "nvfp4", per_row=True, **options)
    with ng.backend("reference"):
        alone = ng.quantize(x.view(-1, 1, 160), "nvfp4", **options)
    assert_same_bits(q.decode_scale, alone.decode_scale.view(2, 160, 1))
    assert_same_bits(q.dequantize().nan_to_num(), alone.dequantize().view(x.shape).nan_to_num())
    assert_same_cast(ng.quantize(x.mT.contiguous(), "nvfp4", dim=-2, per_row=True, **options), q.mT)


@pytest.mark.parametrize("shape", [(32,), (1, 32), (0, 32), (3, 0), (2, 1, 16)])
def test_small_shapes_have_a_scale_for_each_row(shape):
    q = ng.quantize(x := gaussian(*shape, device="cpu"), "nvfp4", per_row=True)
    assert q.decode_scale.shape == (*shape[:-1], 1)
    assert_near(q.dequantize(), x, 0.15)


def test_rows_with_their_own_scales_are_multiplied_stacked_and_saved(backend, device, tmp_path):
    x, offs = awkward(device)[0], ends_of([50, 110], device)
    qx = ng.quantize(x, "nvfp4", per_row=True, swizzle=True)
    qw = ng.quantize(gaussian(2, 160, 32, device=device), "nvfp4", dim=-2)
    want = torch.cat(
        [rows @ w for rows, w in zip(qx.dequantize().split([50, 110]), qw.dequantize(), strict=True)]
    )
    got, size = ng.scaled_grouped_mm(qx, qw, offs, out_dtype=torch.float32), qx.decode_scale
    assert_near(got / size, want / size, 1e-4)
    ng.Quantized.stack([qx, qx]).save(tmp_path / "q")
    assert_same_bits(ng.Quantized.load(tmp_path / "q", device=device).dequantize()[1], qx.dequantize())


def test_a_compiled_cast_takes_new_seeds(device):
    x, options = gaussian(8, 64, device=device), {"format": "nvfp4", "per_row": True}
    cast = torch.compile(
        lambda seed: ng.quantize(x, seed=seed, **options).dequantize(), backend="aot_eager", fullgraph=True
    )
    for seed in range(2, 14):
        assert_same_bits(cast(seed), ng.quantize(x, seed=seed, **options).dequantize())


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp8", {"seed": 1}, "only mxfp4 and nvfp4 round stochastically"),
        ("nvfp4", {"seed": 1, "rule": "four_over_six"}, "so seed must be None"),
        ("nvfp4", {"seed": -1}, "seed must be from 0"),
        ("nvfp4", {"seed": 0.5}, "seed must be an integer"),
        ("nvfp4", {"seed": torch.tensor([1, 2])}, "seed must hold one value"),
        ("mxfp4", {"per_row": True}, "mxfp4 has no second scale"),
        ("nvfp4", {"per_row": True, "decode_scale": 1.0}, "takes no offs, encode_scale or decode_scale"),
        ("nvfp4", {"per_row": True, "offs": ends_of([2], "cpu")}, "takes no offs"),
    ],
)
def test_what_does_not_go_together_is_refused(format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ng.quantize(torch.ones(2, 32), format, **options)


def test_a_weight_cannot_have_a_scale_for_each_row():
    x, offs = torch.ones(2, 32), ends_of([2], "cpu")
    w = ng.quantize(torch.ones(1, 16, 32), "nvfp4", per_row=True).mT
    with pytest.raises(ValueError, match="w must have one second scale for each matrix"):
        ng.grouped_mm(x, w, offs)
    with pytest.raises(ValueError, match="qw must have one second scale for each matrix"):
        ng.scaled_grouped_mm(ng.quantize(x, "nvfp4"), w, offs)
