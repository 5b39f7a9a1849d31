"""The recipes that train on the 4-bit weights that will be served."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm.precast import Precast
from narrowgauge.quant.micro.cast import decode_micro
from narrowgauge.quant.operands import cast
from narrowgauge.quant.recipe import RECIPES
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.families import Experts
from support.layers import Layer
from support.problems import Problem, ends_of, gaussian
from support.ranks import worlds

each_recipe = pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"recipe": "mxfp4"}, "mxfp4"),
        ({"recipe": "mxfp4", "exact": True}, "mxfp4"),
        ({"recipe": "nvfp4a16"}, "nvfp4"),
    ],
    ids=["mxfp4", "exact", "nvfp4a16"],
)


def served(w, format):
    """Of (..., N, K), with any K."""
    return ng.quantize(torch.nn.functional.pad(w, (0, -w.shape[-1] % 32)), format).dequantize()[
        ..., : w.shape[-1]
    ]


def folded(w, backend):
    """The values of fprop's operand and of dgrad's."""
    both = cast(w, RECIPES["mxfp4"].w, "torchao", backend, rowwise=True, colwise=True)
    values = []
    for operand, length in zip(both, (w.shape[2], w.shape[1]), strict=False):
        scale = operand.scale.repeat_interleave(128, 2)[:, :, : operand.data.shape[2], None]
        values.append((operand.data.float() * scale).permute(1, 2, 0, 3).flatten(2)[..., :length])
    return values[0], values[1].mT


@pytest.mark.any_kernel
@pytest.mark.parametrize("is_transposed", [False, True])
def test_one_kernel_writes_both_operands_with_the_served_values(is_transposed, backend, device, launches):
    w = gaussian(2, 136, 208, device=device) * torch.logspace(-3, 0, 136, device=device)[:, None].bfloat16()
    # Each tie between two elements.
    w[0, 135, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, -2.5, 3.5, -5])
    both = folded(w.mT.contiguous().mT if is_transposed else w, backend)
    assert launches == ([] if backend == "reference" else ["round_and_fold_tiles"])
    assert_all_same(both, [served(w, "mxfp4")] * 2)


@pytest.mark.any_kernel
def test_folding_changes_a_value_only_past_the_stated_span(backend, device):
    row = torch.tensor([4.0, 0.5, 1.5, 6] * 8, device=device)
    w = row * torch.exp2(-torch.arange(20.0, device=device))[None, :, None]
    for top, last_exact in ((6, 15), (4, 15)):
        w[0, 0] = row.clamp(max=top)
        assert (folded(w, backend)[0] == w).all(2)[0].tolist() == [
            span <= last_exact - 1 for span in range(20)
        ]
    w[0, 1, 5] = torch.inf
    assert folded(w, backend)[0].isnan()[0].sum(1).tolist() == [0, 32] + [0] * 18


@pytest.mark.replayed
@pytest.mark.parametrize(("name", "width"), [("biased", 96), ("gpt-oss", 128)])
def test_mxfp4_is_fp8_on_the_frozen_weights(name, width, backend, device):
    layer = Experts.draw(name, 40, 160, width, 2, 2, device)

    def on_frozen(x, ids, weights, gate_up, down, **options):
        return ng.moe.experts(x, ids, weights, *(ng.quantize(w, "mxfp4") for w in (gate_up, down)), **options)

    got = layer.run(name, recipe="mxfp4")
    assert_all_same(got[:3] + got[5:], layer.run(name, on_frozen, trains_weights=False))


@each_recipe
@pytest.mark.parametrize("mode", ["keep", "recast", "reuse"])
def test_gradients_pass_straight_through_a_layer(options, format, mode, device):
    layer = Layer.draw(60, 160, 96, 3, 2, device)
    want = layer._replace(gate_up=served(layer.gate_up, format), down=served(layer.down, format)).exact()
    with ng.moe.cast_weights(mode):
        assert_all_near(layer.run(**options), want, 0.09 if options == {"recipe": "mxfp4"} else 0.01)


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_pass_straight_through_a_gemm_of_any_size(options, format, dtype, backend, device):
    problem = Problem.draw([21, 0, 30], 72, 40, device, dtype=dtype, bias=True)
    want = problem._replace(w=served(problem.w.mT, format).mT).exact()
    assert_all_near(problem.run(**options), want, 0.045 if options == {"recipe": "mxfp4"} else 0.005)


@pytest.mark.any_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_layers_nvfp4_values_are_those_of_the_codes(dtype, backend, device, launches):
    sizes = torch.logspace(-9, 9, 37, device=device)[:, None]
    x, w = (gaussian(*shape, 300, device=device, dtype=dtype) * sizes.to(dtype) for shape in ((37,), (3, 37)))
    x[4], w[1], x[7, 20], w[2, 30, 299] = 0, 0, torch.nan, torch.inf
    blocks = plan_blocks(ends_of([37], device), 37, backend)
    for name, source, groups in (("w", w, None), ("w", w.mT.contiguous().mT, None), ("x", x, blocks)):
        options = {"rowwise": True, "colwise": False, "blocks": groups, "via": torch.bfloat16}
        got = cast(source, getattr(RECIPES["nvfp4 in bf16"], name), "mslk", backend, **options).rowwise
        codes = cast(source, getattr(RECIPES["nvfp4"], name), "mslk", "reference", **options).rowwise
        want = decode_micro(codes, source.shape, -1, groups and groups.ends(), "reference")
        assert_same_bits(got.data, want if groups is None else (want * codes.row_scale[:, None]).bfloat16())
        assert_same_bits(got.decode_scale, codes.decode_scale)
    assert backend == "reference" or {"round_micro_weights", "round_micro_rows"} <= set(launches)


@pytest.mark.replayed
def test_the_fused_nvfp4_layer_rounds_as_its_gemms_do(backend, device, launches):
    layer = Layer.draw(40, 160, 96, 3, 2, device)
    # Powers of two, which change no rounding whether they come before `down` or after it.
    layer = layer._replace(weights=layer.weights.mul(3).floor().exp2())
    got = layer.run(recipe="nvfp4")
    assert "decode_micro_tiles" not in launches
    apart = layer.run(recipe="nvfp4", activation=lambda z: ng.moe.Activation()(z.float()).to(z.dtype))
    assert_all_near(got, apart, 0.02)


def across_ranks(group, *tensors, **options):
    return Layer(*tensors).run(group=group, capacity=128, **options)


@worlds(distributed=(2,), streams=(2,))
@each_recipe
def test_experts_over_ranks_round_alike(world, options, format):
    layer = Layer.draw(40, 128, 32, 4, 2, torch.device("cpu"))
    results = world.run(across_ranks, [tuple(own) for own in layer.split([25, 15])], **options)
    for pieces, want in zip(zip(*results, strict=True), layer.run(**options), strict=True):
        assert_near(torch.cat(pieces), want, 0.06 if options == {"recipe": "mxfp4"} else 0.006)


def test_frozen_weights_are_taken_as_they_are_and_gathered_ones_are_refused(device):
    x, w = gaussian(4, 128, device=device), ng.quantize(gaussian(1, 64, 128, device=device), "fp8_128x128")
    offs = torch.tensor([4], dtype=torch.int32, device=device)
    assert_same_bits(ng.grouped_mm(x, w.mT, offs, recipe="mxfp4"), ng.grouped_mm(x, w.mT, offs))
    for recipe in ("mxfp4", "nvfp4", "nvfp4a16"):
        with pytest.raises(ValueError, match="cannot take gather_experts_in_fp8's"):
            ng.grouped_mm(x, Precast(w.data.view(torch.uint8), w.scale, x.dtype).mT, offs, recipe=recipe)
