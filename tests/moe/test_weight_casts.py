import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import weights
from narrowgauge.moe.routing import sort_slots
from narrowgauge.quant.recipe import RECIPES
from narrowgauge.runtime import plans
from narrowgauge.runtime.op import SHAPES_ONLY
from support.compare import assert_all_same
from support.layers import Layer


@pytest.fixture
def layer(device):
    torch.compiler.reset()
    layer = Layer.draw(40, 48, 128, 2, 2, device)
    gate_up, down = torch.nn.Parameter(layer.gate_up), torch.nn.Parameter(layer.down)
    return layer._replace(x=layer.x.requires_grad_(), gate_up=gate_up, down=down)


@pytest.fixture
def casts(monkeypatch, launches):
    """For each part of a projection that is cast: whether for forward, and whether for backward."""
    made, cast = [], weights.cast

    def record(part, formats, rule, backend, *, rowwise, colwise, **options):
        # Adapters have a rank of 4.
        if backend != SHAPES_ONLY and 4 not in part.shape:
            plans.opaque(made.append, (bool(rowwise), bool(colwise)))
        return cast(part, formats, rule, backend, rowwise=rowwise, colwise=colwise, **options)

    monkeypatch.setattr(weights, "cast", record)
    return made


def step(layer, experts=ng.moe.experts):
    out = experts(*layer[:5])
    return out, *torch.autograd.grad(out, (layer.x, layer.gate_up, layer.down), layer.grad)


@pytest.mark.parametrize("way", ["eager", "compiled", "checkpointed"])
@pytest.mark.parametrize(("mode", "count"), [("keep", 6), ("recast", 12), ("reuse", 2)])
def test_every_mode_gives_the_same_bits(mode, count, way, layer, casts):
    experts = {
        "eager": ng.moe.experts,
        "compiled": torch.compile(ng.moe.experts, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *arguments: checkpoint(ng.moe.experts, *arguments, use_reentrant=False),
    }[way]
    want = step(layer, experts)
    casts.clear()
    with ng.moe.cast_weights(mode):
        for _ in range(3):
            assert_all_same(step(layer, experts), want)
    assert len(casts) == count + 6 * (way == "checkpointed" and mode != "reuse")


@pytest.mark.parametrize("kind", ["lora", "nvfp4", "exact", "python", "transposed", "float32"])
@pytest.mark.parametrize(("mode", "count"), [("keep", 6), ("recast", 12), ("reuse", 2)])
def test_every_path_honours_the_mode(mode, count, kind, layer, casts, device):
    factors = (torch.ones(shape, device=device) / 99 for shape in ((4, 48), (128, 4)))
    options = {
        "lora": {"lora": {"up": tuple(factors)}},
        "nvfp4": {"recipe": "nvfp4"},
        "exact": {"recipe": "mxfp8", "exact": True},
        "python": {"activation": lambda x: x[:, ::2] * x[:, 1::2]},
        "float32": {"recipe": "bf16"},
    }.get(kind, {})
    stored = {"transposed": lambda w: w.mT.contiguous(), "float32": lambda w: w.float()}.get(
        kind, lambda w: w
    )
    layer = layer._replace(
        **{name: torch.nn.Parameter(stored(getattr(layer, name))) for name in ("gate_up", "down")}
    )

    def experts(x, ids, weights, *stacks):
        with torch.autocast(device.type, torch.bfloat16):
            return ng.moe.experts(
                x, ids, weights, *(w.mT if kind == "transposed" else w for w in stacks), **options
            )

    want = step(layer, experts)
    casts.clear()
    with ng.moe.cast_weights(mode):
        for _ in range(3):
            assert_all_same(step(layer, experts), want)
    assert len(casts) == count


def test_inference_casts_for_forward_only(layer, casts):
    with torch.no_grad():
        ng.moe.experts(*layer[:5])
    assert casts == [(True, False)] * 2


def step_optimizer(weight, **options):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.1, **options).step()


@pytest.mark.parametrize(
    "change",
    [
        step_optimizer,
        lambda weight: step_optimizer(weight, fused=True),
        lambda weight: weight.detach()[1, 3, 5].add_(9),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
    ids=["optimizer", "fused optimizer", "one element", "new data"],
)
def test_reuse_casts_again_after_a_change(change, layer):
    with ng.moe.cast_weights("reuse"):
        before = step(layer)
        change(layer.down)
        after = step(layer)
    assert not torch.equal(before[0], after[0])
    assert_all_same(after, step(layer))


@pytest.mark.parametrize("rows", [slice(None), slice(1, None, 2)])
def test_a_change_that_torch_does_not_see_is_an_error(rows):
    # On the CPU, since a failed assertion on a GPU ends the process's use of it.
    x, ids, weights, gate_up, down, _ = Layer.draw(40, 48, 32, 2, 2, torch.device("cpu"))
    down = torch.nn.Parameter(down)
    with ng.moe.cast_weights("reuse"):
        ng.moe.experts(x, ids, weights, gate_up, down)
        down.data[:, rows] = 0
        with pytest.raises(RuntimeError, match="a weight changed inside"):
            ng.moe.experts(x, ids, weights, gate_up, down)


def test_weights_that_are_freed_between_uses_get_a_warning(layer):
    with ng.moe.cast_weights("reuse"):
        step(layer)
        layer.down.untyped_storage().resize_(0)
        with pytest.warns(UserWarning, match="reshard_after_forward=False"):
            step(layer._replace(down=torch.nn.Parameter(torch.ones_like(layer.down))))


def test_only_parameters_are_remembered(layer, casts):
    with ng.moe.cast_weights("reuse"):
        layer.run()
        layer.run()
    assert len(casts) == 8


def test_nothing_outlives_the_block(layer):
    with ng.moe.cast_weights("reuse"):
        out = ng.moe.experts(*layer[:5])
        remembered = [weakref.ref(casts.fprop[0].data) for _, casts in weights._remembered.values()]
    gc.collect()
    assert [reference() for reference in remembered] == [None, None]
    assert_all_same(torch.autograd.grad(out, layer.x, layer.grad), step(layer)[1:2])


def test_a_weight_that_changes_before_it_is_recast_is_an_error(layer):
    with ng.moe.cast_weights("recast"):
        out = ng.moe.experts(*layer[:5])
    layer.down.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(layer.grad)


@pytest.mark.gpu
def test_a_cuda_graph_casts_for_itself(layer):
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with ng.moe.cast_weights("reuse"), torch.no_grad():
        with torch.cuda.stream(stream):
            ng.moe.experts(*layer[:5])
        with torch.cuda.graph(graph, stream=stream):
            out = ng.moe.experts(*layer[:5])
    layer.down.detach().mul_(2)
    graph.replay()
    assert_all_same([out], step(layer)[:1])


def test_an_unknown_mode_lists_the_valid_ones():
    with (
        pytest.raises(ValueError, match="'keep', 'recast', 'reuse'; got 'cache'"),
        ng.moe.cast_weights("cache"),
    ):
        pass


@pytest.mark.parametrize(("tokens", "is_skipped"), [(3, True), (40, False)])
def test_a_small_batch_casts_only_the_experts_that_it_uses(tokens, is_skipped, backend, device):
    layer = Layer.draw(tokens, 128, 128, 3, 2, device)
    layer.ids[layer.ids == 1] = 2
    kept = layer.run()
    with ng.moe.cast_weights("recast"):
        assert_all_same(layer.run(), kept)
    blocks = plan_blocks(sort_slots(layer.ids, 3).offs, 2 * tokens, backend)
    how = {"fprop": True, "dgrad": False, "blocks": blocks}
    (cast,) = weights.cast_weight([layer.down], RECIPES["fp8"], torch.bfloat16, backend, **how).fprop
    # New memory is NaN here.
    assert cast.scale.isnan().flatten().tolist() == [False, is_skipped and backend != "reference", False]
