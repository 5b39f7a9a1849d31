"""`moe.sorted_experts`: the layer behind someone else's dispatcher."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import narrowgauge as ng
from support.adapted import Adapted
from support.compare import assert_all_near, assert_all_same, assert_same_bits
from support.families import Experts
from support.layers import TOLERANCE, Layer
from support.ops import opcheck_calls
from support.paths import watching_paths
from support.problems import ends_of
from support.synchronization import forbidding_synchronization


def dispatched(*, multiple=1, tail=0, run=ng.moe.sorted_experts):
    """`moe.experts` as a trainer builds it: groups padded with zeros, and then rows that hold anything."""

    def experts(x, ids, weights, gate_up, down, **options):
        slots = [(ids == expert).nonzero() for expert in range(down.shape[0])]
        padded = [torch.cat([own, own.new_full((-len(own) % multiple, 2), -1)]) for own in slots]
        token, slot = torch.cat(padded).T
        rows, row_weights = x[token] * (token >= 0)[:, None], weights[token, slot] * (token >= 0)
        rows, row_weights = (
            torch.cat([each, each.new_full((tail, *each.shape[1:]), torch.nan)])
            for each in (rows, row_weights)
        )
        y = run(
            rows, ends_of([*map(len, padded)], x.device), gate_up, down, row_weights=row_weights, **options
        )
        assert not y[len(token) :].any()
        return (
            torch.zeros_like(x).float().index_add(0, token.clamp(min=0), y[: len(token)].float()).to(y.dtype)
        )

    return experts


@pytest.mark.replayed
@pytest.mark.parametrize(
    ("recipe", "pair"), [("fp8", False), ("fp8", True), ("bf16", False), ("bf16", True), ("nvfp4", False)]
)
def test_ragged_rows_give_the_bits_of_the_whole_layer(recipe, pair, backend, device):
    """With one slot for each token, no sum is taken in another order."""
    layer = Layer.draw(150, 144, 128, 3, 1, device)
    layer.ids[layer.ids == 1], layer.ids[::5] = 0, -1
    results = layer.run(dispatched(tail=7), recipe=recipe, pair=pair)
    assert_all_same(
        [each + 0 for each in results], [each + 0 for each in layer.run(recipe=recipe, pair=pair)]
    )


@given(
    name=st.sampled_from(["biased", "gemma", "nemotron", "python"]),
    recipe=st.sampled_from(["bf16", "fp8", "mxfp8"]),
    tokens=st.integers(40, 200),
    experts=st.integers(1, 3),
    multiple=st.sampled_from([1, 16, 128]),
    tail=st.integers(0, 200),
)
def test_padded_groups_are_near_float64(name, recipe, tokens, experts, multiple, tail, device):
    layer = Experts.draw(name, tokens, 144, 48, experts, 2, device)
    with watching_paths() as paths:
        results = layer.run(name, dispatched(multiple=multiple, tail=tail), recipe=recipe)
    assert paths == ["unfused" if name == "python" else "fused"]
    assert_all_near(results, layer.exact(name), 1.5 * TOLERANCE[recipe])


@pytest.mark.parametrize("recipe", ["fp8", "bf16", "nvfp4"])
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_adapters_and_frozen_weights(format, recipe, device):
    layer = Adapted.draw("biased", 90, 256, 128, 2, 1, device, rank=8)
    results = layer.run("biased", format, experts=dispatched(tail=3), recipe=recipe)
    assert_all_near(results, layer.run("biased", format, recipe=recipe), 0.005)


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
def test_no_pass_moves_the_rows(recipe, backend, device, launches):
    Layer.draw(70, 128, 128, 2, 1, device).run(dispatched(), recipe=recipe)
    assert not [name for name in launches if name.startswith(("gather_", "sum_token", "order_"))]
    assert launches.count("clear_tail_rows") == (0 if backend == "reference" else 2)


def test_fp8_saves_the_rows_cast_and_not_the_rows(device):
    layer, saved = Layer.draw(300, 256, 128, 2, 1, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ng.moe.sorted_experts(
            layer.x, ends_of([100, 200], device), layer.gate_up.requires_grad_(), layer.down
        )
    assert layer.x.data_ptr() not in [each.data_ptr() for each in saved]


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("sizes", [[0, 0], [0, 9]])
@pytest.mark.parametrize("tail", [0, 5])
def test_the_tail_and_idle_experts_get_zeros(tail, sizes, dtype, recipe, device, dirty_memory):
    used = sum(sizes)
    layer = Layer.draw(used + tail, 32, 16, 2, 1, device, dtype=dtype)
    layer.x[used:] = torch.nan
    rows, gate_up, down = (each.requires_grad_() for each in (layer.x, layer.gate_up, layer.down))
    out = ng.moe.sorted_experts(rows, ends_of(sizes, device), gate_up, down, recipe=recipe)
    out.sum().backward()
    assert (out.shape, out.dtype, out._is_view()) == (rows.shape, dtype, False)
    assert not any(each.any() for each in (out[used:], rows.grad[used:], gate_up.grad[0], down.grad[0]))
    assert all(each.isfinite().all() and each.any() == (used > 0) for each in (out, rows.grad, down.grad))


def test_without_weights_each_row_counts_once(device):
    layer, offs = Layer.draw(40, 32, 16, 2, 1, device), ends_of([15, 25], device)
    given = (layer.x, offs, layer.gate_up, layer.down)
    ones = torch.ones(40, device=device)
    assert_same_bits(ng.moe.sorted_experts(*given), ng.moe.sorted_experts(*given, row_weights=ones))


def test_it_compiles_whole_and_passes_opcheck(device):
    compiled = torch.compile(ng.moe.sorted_experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (40, 57):
        layer = Layer.draw(tokens, 32, 16, 2, 2, device)
        assert_all_same(layer.run(dispatched(tail=2, run=compiled)), layer.run(dispatched(tail=2)))
    assert opcheck_calls(lambda: layer.run(dispatched())) == ["experts", "experts_backward"]


@pytest.mark.gpu
def test_the_host_never_reads_the_offsets(device):
    layer, offs = Layer.draw(300, 256, 128, 2, 1, device), ends_of([100, 150], device)
    rows = layer.x.requires_grad_()
    with forbidding_synchronization():
        ng.moe.sorted_experts(rows, offs, layer.gate_up, layer.down).backward(layer.grad)
    assert rows.grad[:250].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": torch.ones(2, 4, 32)}, ValueError, r"rows must have shape \(R, H\); got \(2, 4, 32\)"),
        ({"offs": torch.tensor([3, 8])}, TypeError, "offs.*int32.*int64"),
        ({"offs": torch.tensor([8], dtype=torch.int32)}, ValueError, r"offs must have shape \(G=2"),
        ({"offs": torch.tensor([5, 3], dtype=torch.int32)}, ValueError, "group ends that never fall"),
        ({"offs": torch.tensor([5, 9], dtype=torch.int32)}, ValueError, "must not exceed the 8 rows"),
        ({"row_weights": torch.ones(8, 1)}, ValueError, r"row_weights must have shape \(R=8"),
        ({"down": torch.ones(2, 16, 32)}, ValueError, r"down must have shape \(E, H=32, I\)"),
    ],
)
def test_bad_input_is_named(change, error, message):
    given = {
        "rows": torch.ones(8, 32),
        "offs": torch.tensor([3, 8], dtype=torch.int32),
        "gate_up": torch.ones(2, 32, 32),
        "down": torch.ones(2, 32, 16),
    }
    with pytest.raises(error, match=message):
        ng.moe.sorted_experts(**given | change)


@pytest.mark.replayed
@pytest.mark.parametrize("recipe", ["fp8", "mxfp4"])
def test_a_gate_and_an_up_of_whole_blocks_share_one_gemm(recipe, backend, device, launches):
    layer = Layer.draw(40, 160, 128, 3, 2, device)
    got = layer.run(recipe=recipe, pair=True)
    assert ("hopper_gated_gemm" in launches) == (backend == "hopper")
    assert_all_same(got, layer.run(recipe=recipe))
