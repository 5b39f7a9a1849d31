"""Overflow and disagreement. Every rank hears of them, and no result looks right."""

import pytest
import torch

import narrowgauge as ng
from support.compare import assert_all_near
from support.layers import TOLERANCE, Layer
from support.ranks import worlds

CPU = torch.device("cpu")


def fail_and_recover(group, *tensors, changes, **options):
    """Rank 1 makes `changes` to the first call. Returns its error and output, and a good call's output."""
    layer, said, out = Layer(*tensors), None, None
    own = options | (changes if group.rank() == 1 else {})
    x, ids, weights, gate_up, down, _ = layer
    experts, slots, width = own.pop("experts", None), own.pop("slots", None), own.pop("width", None)
    x = x[:, :width].detach().requires_grad_(own.pop("trains", False))
    inner = own.pop("intermediate", 16)
    weights_of_experts = gate_up[:experts, : 2 * inner, :width], down[:experts, :width, :inner]
    try:
        out = ng.moe.experts(x, ids[:, :slots], weights[:, :slots], *weights_of_experts, group=group, **own)
        ng.comm.check(group)
    except ng.comm.CommError as error:
        said = str(error)
    ng.comm.reset(group)
    few = [t[:2] if t.dim() == 2 else t for t in layer[:5]]
    return said, out, ng.moe.experts(*few, group=group, recipe="bf16", capacity=32)


def assert_all_failed_and_recovered(results, layer, tokens, words):
    for (said, out, later), want in zip(results, layer.exact()[0].split(tokens), strict=True):
        assert all(word in said for word in words), said
        assert out is None or out.isnan().all()
        assert_all_near([later], [want[:2]], TOLERANCE["bf16"])


@worlds(kernels=(4,), distributed=(4,))
def test_overflow_is_an_error_on_every_rank(world):
    layer, tokens = Layer.draw(1024, 16, 16, 8, 2, CPU), [256] * 4
    layer.ids.copy_(torch.tensor([0, 1]))
    inputs = [tuple(own) for own in layer.split(tokens)]
    results = world.run(fail_and_recover, inputs, changes={}, recipe="bf16", capacity=768)
    assert_all_failed_and_recovered(results, layer, tokens, ["rank 0 was sent 2048 rows", "capacity"])


CHANGES = [
    {"experts": 1},
    {"slots": 1},
    {"width": 16},
    {"intermediate": 8},
    {"capacity": 33},
    {"recipe": "fp8"},
    {"trains": True},
    {"capacity": None, "expert_capacity": 8},
]


@worlds(kernels=(2,), distributed=(2,))
@pytest.mark.parametrize("changes", CHANGES, ids=lambda changes: [*changes][-1])
def test_ranks_that_disagree_are_named_on_every_rank(world, changes):
    if world.kind == "kernels" and not torch.cuda.is_available() and changes not in CHANGES[:1]:
        pytest.skip("in Triton's interpreter, one is enough")
    layer = Layer.draw(8, 32, 16, 4, 2, CPU)
    layer.ids.remainder_(2)
    inputs = [tuple(own) for own in layer.split([4, 4])]
    results = world.run(fail_and_recover, inputs, changes=changes, recipe="bf16", capacity=32)
    words = ["ranks 0 and 1 both called moe.dispatch", "numbers of experts, top_k, widths"]
    assert_all_failed_and_recovered(results, layer, [4, 4], words)
