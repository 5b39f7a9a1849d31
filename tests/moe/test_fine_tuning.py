"""Frozen weights and adapters in the fused layer, against float64 on the decoded and merged weights."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.runtime import plans
from support.adapted import STORED, Adapted
from support.compare import assert_all_near, assert_all_same, assert_same_bits
from support.layers import TOLERANCE
from support.ops import opcheck_calls
from support.synchronization import forbidding_synchronization


@pytest.mark.replayed
@pytest.mark.parametrize(
    ("name", "format", "recipe", "width", "rank"),
    [
        ("gemma", "fp8_128x128", "fp8", 128, 16),
        ("biased", "mxfp4", "fp8", 160, 20),
        ("biased", None, "bf16", 48, 3),
    ],
)
def test_each_back_end(name, format, recipe, width, rank, backend, device, launches):
    tuned = Adapted.draw(name, 100, 256, width, 3, 2, device, rank=rank)
    tuned.layer.ids[tuned.layer.ids == 1] = 2
    got = tuned.run(name, format, recipe=recipe)
    assert_all_near(got, tuned.exact(name, format), TOLERANCE[recipe])
    assert not any(gradient[1].any() for gradient in got[-4:])
    assert backend == "reference" or {"lora_shrink", "lora_factor_gradient"} <= set(launches)


@pytest.mark.large
@pytest.mark.parametrize("rank", [1, 32, 64, 72, 200])
@pytest.mark.parametrize(("recipe", "format"), [("fp8", "fp8_128x128"), ("bf16", "nvfp4"), ("fp8", None)])
def test_any_rank_over_many_tiles(rank, recipe, format, backend, device):
    tuned = Adapted.draw("biased", 9000 if device.type == "cuda" else 200, 512, 160, 5, 2, device, rank=rank)
    assert_all_near(
        tuned.run("biased", format, recipe=recipe), tuned.exact("biased", format), TOLERANCE[recipe]
    )


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.parametrize("format", [None, *STORED])
@pytest.mark.parametrize("name", ["biased", "transposed", "gpt-oss", "nemotron", "python", "normed"])
def test_every_family_and_format(name, format, adapters, device):
    tuned = Adapted.draw(name, 200, 160, 96, 3, 2, device)
    want = tuned.exact(name, format, adapters=adapters)
    # Behind a clamp, a rounding can change an element's whole gradient.
    is_clamped = name in ("gpt-oss", "normed")
    got = tuned.run(name, format, adapters=adapters, recipe="bf16")
    assert_all_near(got, want, 0.1 if is_clamped else TOLERANCE["bf16"])
    got = tuned.run(name, format, adapters=adapters)
    assert_all_near(got[:1], want[:1], TOLERANCE["fp8"])
    assert_all_near(got, want, 0.35 if is_clamped else TOLERANCE["fp8"])


@pytest.mark.parametrize(("recipe", "exact"), [("mxfp8", False), ("mxfp8", True), ("nvfp4", False)])
@pytest.mark.parametrize("format", [None, "fp8_128x128", "nvfp4"])
def test_the_other_recipes(recipe, exact, format, device):
    tuned = Adapted.draw("biased", 200, 160, 96, 3, 2, device)
    got = tuned.run("biased", format, recipe=recipe, exact=exact)
    assert_all_near(got, tuned.exact("biased", format), TOLERANCE[recipe])


@pytest.mark.parametrize("format", STORED)
def test_exact_leaves_fp8_tensor_cores_only_where_they_would_round_a_weight(format, device):
    tuned = Adapted.draw("gemma", 50, 160, 96, 3, 2, device)
    same = tuned.run("gemma", format, recipe="fp8" if format == "fp8_128x128" else "bf16")
    assert_all_same(tuned.run("gemma", format, exact=True), same)


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_a_frozen_pair_beside_an_ordinary_down(format, device):
    x, ids, weights, grad, gate_up, down = Adapted.draw("gemma", 200, 160, 96, 3, 2, device).layer[:6]
    pair = [
        ng.quantize(half * factor, format) for half, factor in zip(gate_up.chunk(2, 1), (1, 3), strict=True)
    ]
    decoded = torch.cat([q.dequantize(x.dtype) for q in pair], 1)
    leaves, results = [t.requires_grad_() for t in (x, weights, down)], []
    for first, recipe in ((pair, "fp8"), (decoded, "bf16")):
        out = ng.moe.experts(x, ids, weights, first, down, recipe=recipe)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    assert_all_near(*results, TOLERANCE["fp8"])
    with pytest.raises(ValueError, match=f"stored alike; got {format} along dim -1 and torch.bfloat16"):
        ng.moe.experts(x, ids, weights, (pair[0], gate_up[:, 96:]), down)


def test_a_frozen_pair_may_differ_in_strides_and_dim(device):
    x, ids, weights, _, gate_up, down = Adapted.draw("gemma", 20, 128, 128, 3, 2, device).layer[:6]
    gate, up = (ng.quantize(half, "fp8_128x128") for half in gate_up.chunk(2, 1))
    turned = ng.Quantized(data=up.data.mT.contiguous(), scale=up.scale.mT, format=up.format).mT
    outs = [ng.moe.experts(x.requires_grad_(), ids, weights, (gate, each), down) for each in (up, turned)]
    assert_all_same(*([out, *torch.autograd.grad(out, x, x)] for out in outs))


@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_each_factor_alone_gets_the_gradient_that_it_gets_with_the_others(recipe, device):
    tuned = Adapted.draw("gemma", 40, 64, 32, 3, 2, device)
    (x, ids, weights, grad), frozen = tuned.layer[:4], tuned.frozen("gemma", "mxfp4")

    def gradients(trained):
        factors = [factor.detach().requires_grad_(i in trained) for i, factor in enumerate(tuned.factors)]
        lora = {"gate_up": factors[:2], "down": factors[2:]}
        out = ng.moe.experts(x, ids, weights, *frozen, lora=lora, recipe=recipe)
        return torch.autograd.grad(out, [factors[i] for i in trained], grad)

    assert_all_same([gradients([i])[0] for i in range(4)], gradients(range(4)))


@pytest.mark.any_kernel
@pytest.mark.parametrize("tokens", [0, 1])
def test_no_token_or_none_with_an_expert(tokens, backend, device):
    tuned = Adapted.draw("gemma", 1, 64, 32, 3, 1, device)
    results = tuned.run("gemma", "mxfp4")
    fewer = tuned.layer._replace(
        **{name: getattr(tuned.layer, name)[:tokens] for name in tuned.layer._fields[:4]}
    )
    assert not any(each.any() for each in (*results, *tuned._replace(layer=fewer).run("gemma", "mxfp4")))


def test_a_nan_stays_in_its_token(backend, device):
    tuned = Adapted.draw("gemma", 20, 64, 32, 3, 2, device)
    want = tuned.run("gemma", "mxfp4")[0]
    tuned.layer.x[7, 3], want[7] = torch.nan, torch.nan
    assert_same_bits(tuned.run("gemma", "mxfp4")[0], want)


def test_tiny_gradients_reach_the_adapters(backend, device):
    tuned = Adapted.draw("gemma", 40, 64, 32, 3, 2, device)
    tuned.layer.grad.mul_(2.0**-40)
    assert_all_near(tuned.run("gemma", "mxfp4"), tuned.exact("gemma", "mxfp4"), TOLERANCE["fp8"])


@pytest.mark.parametrize("format", ["fp8_128x128", "nvfp4"])
def test_the_compiler_and_checkpointing_give_eagers_bits(format, device):
    torch.compiler.reset()
    tuned = Adapted.draw("gpt-oss", 30, 64, 32, 3, 2, device)
    want = tuned.run("gpt-oss", format)
    assert_all_same(tuned.run("gpt-oss", format, torch.compile(ng.moe.experts, fullgraph=True)), want)
    recomputed = functools.partial(checkpoint, ng.moe.experts, use_reentrant=False)
    assert_all_same(tuned.run("gpt-oss", format, recomputed), want)


def test_opcheck_sees_one_operation_each_way(device):
    tuned = Adapted.draw("gemma", 20, 64, 32, 3, 2, device)
    # opcheck compares what is saved too, where a slot without an expert has an unwritten row.
    tuned.layer.ids.clamp_(min=0)
    names = opcheck_calls(lambda: tuned.run("gemma", "nvfp4"))
    assert names[2:] == ["sort_by_expert", "experts", "experts_backward"]


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
def test_no_copy_or_gradient_of_a_weight_outlives_its_pass(format):
    """At the shapes of Qwen3-30B-A3B."""
    empty = functools.partial(torch.empty, dtype=torch.bfloat16, device="meta")
    x, weights = empty(4096, 2048, requires_grad=True), empty(4096, 8)
    frozen = [ng.quantize(empty(128, *shape), format) for shape in ((1536, 2048), (2048, 768))]
    shapes = ((16, 2048), (1536, 16), (16, 768), (2048, 16))
    factors = [empty(128, *shape, requires_grad=True) for shape in shapes]
    out = ng.moe.experts(
        x, weights.long(), weights, *frozen, lora={"gate_up": factors[:2], "down": factors[2:]}
    )
    kept = sum(t.nbytes for t in out.grad_fn.saved_tensors if t is not None)
    own = sum(t.nbytes for t in (x, *factors, *itertools.chain(*((q.data, q.scale) for q in frozen))))
    activations = 4096 * 8 * (1536 * 2 + 768)
    assert activations <= kept - own <= 1.04 * activations


@pytest.mark.gpu
def test_repeats_and_graphs_give_the_same_bits_without_waiting_for_the_gpu(device):
    tuned = Adapted.draw("biased", 2000, 512, 256, 16, 4, device)
    first, graph = tuned.run("biased", "nvfp4"), torch.cuda.CUDAGraph()
    with forbidding_synchronization():
        runs = [tuned.run("biased", "nvfp4") for _ in range(30)]
    with torch.cuda.graph(graph):
        runs.append(tuned.run("biased", "nvfp4"))
    graph.replay()
    for each in runs:
        assert_all_same(each, first)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "format", "recipe", "rank"),
    [
        ("biased", None, "fp8", 0),
        ("deepseek", None, "mxfp8", 0),
        ("gemma", "fp8_128x128", "fp8", 16),
        ("biased", "nvfp4", "fp8", 72),
    ],
)
def test_the_activation_as_an_epilogue_has_the_bits_of_a_pass(
    name, format, recipe, rank, device, launches, dirty_memory
):
    tuned = Adapted.draw(name, 5000, 640, 384, 7, 2, device, rank=rank or 1)
    tuned.layer.ids[tuned.layer.ids == 1] = 2
    tuned.layer.x[77, 5] = torch.inf
    options = {"recipe": recipe, "adapters": rank > 0}
    fused = [tuned.run(name, format, **options) for _ in range(3)]
    assert (launches.count("hopper_gated_gemm"), launches.count("weighted_activation")) == (3, 0)
    plans.forget()
    with mock.patch("narrowgauge.moe.kernels.gated_gemm.decline", return_value="this test says so"):
        apart = tuned.run(name, format, **options)
    assert launches.count("weighted_activation") == 1
    assert apart[0].isfinite().all(1).sum() == 4999
    for each in fused:
        assert_all_same(each, apart)
