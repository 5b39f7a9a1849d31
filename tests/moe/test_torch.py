"""The expert layer inside PyTorch: the compiler, graphs, checkpointing, and what it keeps."""

import functools
import gc
import os
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import narrowgauge as ng
from narrowgauge.gemm import reference
from narrowgauge.quant import operands
from narrowgauge.runtime.context import watching_launches
from support.adapted import Adapted
from support.compare import assert_all_same
from support.layers import Layer
from support.ops import opcheck_calls
from support.replaying import planning_on
from support.synchronization import forbidding_synchronization

each_recipe = pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])


@pytest.fixture
def layer(device):
    torch.compiler.reset()
    return Layer.draw(70, 144, 128, 3, 2, device)


@pytest.mark.parametrize(("recipe", "pair"), [("bf16", False), ("fp8", True), ("nvfp4", False)])
def test_inductor_compiles_one_graph_with_eagers_bits(recipe, pair, layer):
    compiled = torch.compile(ng.moe.experts, fullgraph=True)
    assert_all_same(layer.run(compiled, recipe=recipe, pair=pair), layer.run(recipe=recipe, pair=pair))


@each_recipe
def test_one_dynamic_graph_serves_every_token_count(recipe, layer):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ng.moe.experts, fullgraph=True, backend=counter)

    def marking(x, ids, weights, *others, **options):
        for tensor in (x, ids, weights):
            torch._dynamo.mark_dynamic(tensor, 0)
        return compiled(x, ids, weights, *others, **options)

    for tokens in (5, 64, 70):
        fewer = Layer(*(t[:tokens].clone() if t.dim() == 2 else t for t in layer))
        assert_all_same(fewer.run(marking, recipe=recipe), fewer.run(recipe=recipe))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("recipe", "width"), [("fp8", 128), ("fp8", 48), ("bf16", 48), ("nvfp4", 48)])
def test_opcheck(recipe, width, device):
    layer = Layer.draw(20, 32, width, 3, 2, device)
    assert opcheck_calls(lambda: layer.run(recipe=recipe)) == [
        "sort_by_expert",
        "experts",
        "experts_backward",
    ]


@each_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(recipe, reentrant, layer):
    want = layer.run(recipe=recipe)
    leaves = [tensor.requires_grad_() for tensor in (layer.x, *layer[2:5])]
    out = checkpoint(functools.partial(ng.moe.experts, recipe=recipe), *layer[:5], use_reentrant=reentrant)
    out.backward(layer.grad)
    assert_all_same([out, *(leaf.grad for leaf in leaves)], want)


@pytest.mark.replayed
@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize(
    ("family", "format", "recipe"), [("gpt-oss", "mxfp4", "fp8"), ("gemma", None, "bf16")]
)
def test_a_checkpoints_second_pass_fills_the_output_only_if_it_is_read(
    family, format, recipe, is_read, backend, launches, device
):
    adapted, in_backward = Adapted.draw(family, 20, 128, 128, 2, 2, device), []

    def block(*arguments, **options):
        out = ng.moe.experts(*arguments, **options)
        return out.sin() if is_read else out + 1

    def checkpointed(*arguments, **options):
        out = checkpoint(block, *arguments, use_reentrant=False, **options)
        in_backward.append(len(launches))
        return out

    want = adapted.run(family, format, block, recipe=recipe)
    assert_all_same(adapted.run(family, format, checkpointed, recipe=recipe), want)
    if backend != "reference" and os.environ.get("NARROWGAUGE_REPLAY") == "0":
        # One is x's gradient.
        assert launches[in_backward[0] :].count("sum_token_rows") == 1 + is_read


def test_a_checkpoints_second_pass_needs_no_new_plan_for_a_new_length(layer, device):
    def step(tokens):
        fewer = Layer(*(t[:tokens].clone() if t.dim() == 2 else t for t in layer))
        fewer.run(
            lambda *arguments: checkpoint(lambda: ng.moe.experts(*arguments).sin(), use_reentrant=False)
        )

    replayed = []
    with ng.backend("triton"), planning_on(device):
        for tokens in (5, 5, 5):
            step(tokens)
        with watching_launches(lambda launched: replayed.append(launched.is_replayed)):
            step(7)
    assert set(replayed) == {True}


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoints_first_pass_casts_no_transpose_unless_it_may_be_kept(is_selective, backend, layer):
    want, transposes = layer.run(), []
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.narrowgauge.experts.default])
    options = {"use_reentrant": False, "context_fn": policy if is_selective else noop_context_fn}

    def watch(x, rowwise, colwise, real=operands.cast_fp8, **others):
        if x.dim() == 3:
            transposes.append(colwise is not None)
        real(x, rowwise, colwise, **others)

    with mock.patch.object(operands, "cast_fp8", watch):
        assert_all_same(layer.run(functools.partial(checkpoint, ng.moe.experts, **options)), want)
    assert transposes == ([True, True] if is_selective else [False, False, True, True])


@each_recipe
def test_inputs_are_left_alone_and_backward_can_repeat(recipe, layer):
    before = [tensor.clone() for tensor in layer]
    out = ng.moe.experts(layer.x.requires_grad_(), *layer[1:5], recipe=recipe).mul_(2)
    assert_all_same(*(torch.autograd.grad(out, layer.x, layer.grad, retain_graph=True) for _ in range(2)))
    assert_all_same(layer, before)


def test_other_derivatives_are_refused_not_dropped(layer):
    with pytest.raises(NotImplementedError, match="needs reverse-mode autograd"):
        torch.func.jvp(lambda x: ng.moe.experts(x, *layer[1:5]), (layer.x,), (layer.x,))
    out = ng.moe.experts(layer.x.requires_grad_(), *layer[1:5])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out, layer.x, layer.grad, create_graph=True)


@pytest.mark.parametrize(
    ("recipe", "mode", "bytes_per_weight"),
    [("fp8", "keep", 1), ("fp8", "recast", 0), ("bf16", "keep", 0), ("nvfp4", "recast", 0)],
)
def test_of_the_activations_only_x_and_the_preactivations_are_kept(recipe, mode, bytes_per_weight):
    x, gate_up, down = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for shape in [(16384, 2048), (128, 1536, 2048), (128, 2048, 768)]
    )
    weights = x.new_empty(16384, 8)
    with ng.moe.cast_weights(mode):
        out = ng.moe.experts(x, weights.long(), weights, gate_up, down, recipe=recipe)
    kept = sum(
        t.nbytes for t in out.grad_fn.saved_tensors if t is not None and t is not gate_up and t is not down
    )
    least = x.nbytes + 16384 * 8 * 1536 * 2 + bytes_per_weight * (gate_up.numel() + down.numel())
    assert least <= kept <= 1.01 * least


@pytest.mark.replayed
@pytest.mark.parametrize("retain_graph", [False, True])
def test_backward_frees_what_was_saved_before_the_largest_gradient(retain_graph, backend, layer, monkeypatch):
    leaves = [tensor.requires_grad_() for tensor in (layer.x, *layer[2:5])]
    out, alive = ng.moe.experts(*layer[:5]), []
    saved = [t for t in out.grad_fn.saved_tensors if t is not None and t.dim() > 1 and t.nbytes > 40_000]
    storages = [StorageWeakRef(t.untyped_storage()) for t in saved]
    del saved

    def count():
        # Triton's interpreter leaves a launch's arguments in cycles.
        gc.collect()
        alive.append(sum(not each.expired() for each in storages))

    if backend == "reference":
        monkeypatch.setattr(reference, "matmul", lambda *both, real=reference.matmul: count() or real(*both))
    with watching_launches(lambda launched: "gemm" in launched.kernel and count()):
        torch.autograd.grad(out, leaves, layer.grad, retain_graph=retain_graph)
    # The activation's input, and two cast weights.
    assert (alive[0], alive[-1]) == (3, 3 if retain_graph else 0)


def test_the_call_that_is_traced_frees_as_early_as_the_others(layer, device):
    alive = []
    with ng.backend("triton"), planning_on(device):
        for _ in range(3):
            out = ng.moe.experts(layer.x.requires_grad_(), *layer[1:5])
            preact = StorageWeakRef(out.grad_fn.saved_tensors[1].untyped_storage())
            with watching_launches(lambda _, own=preact: (gc.collect(), alive.append(not own.expired()))):
                out.backward(layer.grad)
            assert (alive[0], alive[-1]) == (True, False)
            alive.clear()


@pytest.mark.gpu
@each_recipe
def test_a_hundred_repeats_give_the_same_bits_without_waiting_for_the_gpu(recipe, device):
    layer = Layer.draw(2000, 512, 256, 16, 4, device)
    first = layer.run(recipe=recipe)
    with forbidding_synchronization():
        same = [
            (a == b).all() for _ in range(100) for a, b in zip(layer.run(recipe=recipe), first, strict=True)
        ]
    assert torch.stack(same).all()


@pytest.mark.gpu
@each_recipe
def test_a_cuda_graph_replays_with_new_routing(recipe, layer):
    layer.run(recipe=recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer.run(recipe=recipe)
    layer.ids.copy_(layer.ids.flip(0) * 2 - 1)
    graph.replay()
    assert_all_same(results, layer.run(recipe=recipe))
