"""Expert parallelism in whichever torchtitan is installed: its routed experts and ours, on real ranks."""

import contextlib
import functools
import importlib.metadata
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp

import narrowgauge as ng
from support import gloo
from support.compare import limit_near_two
from support.ranks import own_device, worlds

pytest.importorskip("torchtitan", reason="needs torchtitan")

from torchao.prototype.moe_training.ep import kernels as padding
from torchtitan.models.common.moe import RoutedExperts

from narrowgauge.integrations import torchtitan as overrides

IS_0_3 = importlib.metadata.version("torchtitan").startswith("0.3.")

if IS_0_3:
    from torchtitan.distributed import activation_checkpoint
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models.common import token_dispatcher
    from torchtitan.models.common.moe import GroupedExperts

    # The models import this name for their FSDP code, which no test here runs. torch 2.11 lacks it.
    with mock.patch.object(torch.distributed.fsdp, "DataParallelMeshDims", object, create=True):
        from torchtitan.models.gpt_oss.moe import GptOssGroupedExperts
    # It lacks this too, which the all-to-all dispatcher asks.
    vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)
else:
    from torchtitan.distributed import activation_remat
    from torchtitan.distributed.spmd_types import set_spmd_meshes
    from torchtitan.models.base.module import Module
    from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import token_dispatcher
    from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 64, 32
# The gradient jumps at a limit, so the one that values reach suits only bf16.
LIMITS = {"gpt_oss": 7.0, "gpt_oss, clamping": limit_near_two()}
# Norm of the difference from stock, which rounds to bf16 itself, over the norm.
TOLERANCES = {"bf16": 0.015, "fp8": 0.09}


class FixedBuffers(token_dispatcher.AllToAllTokenDispatcher):
    """Hands on rows as DeepEP, HybridEP and MinimalAsyncEP can: in a buffer whose tail was never written."""

    @dataclass(kw_only=True, slots=True)
    class Config(token_dispatcher.AllToAllTokenDispatcher.Config):
        pass

    def dispatch(self, *arguments):
        rows, counts, metadata = super().dispatch(*arguments)
        self.used = len(rows)
        return (
            torch.nn.functional.pad(rows, (0, 0, 0, 200 - len(rows)), value=torch.nan),
            counts.int(),
            metadata,
        )

    def combine(self, rows, *arguments):
        return super().combine(rows[: self.used], *arguments)


DISPATCHERS = {
    "all-to-all": token_dispatcher.AllToAllTokenDispatcher.Config,
    "padded": functools.partial(token_dispatcher.TorchAOTokenDispatcher.Config, pad_multiple=16),
    "fixed buffers": FixedBuffers.Config,
}


def stock_config(model="qwen3", dispatcher="all-to-all"):
    dispatcher, limit = DISPATCHERS[dispatcher](num_experts=EXPERTS, top_k=TOP_K), LIMITS.get(model)
    if IS_0_3:
        inner = (
            functools.partial(GptOssGroupedExperts.Config, swiglu_limit=limit)
            if limit
            else GroupedExperts.Config
        )
        return RoutedExperts.Config(
            inner_experts=inner(dim=HIDDEN, hidden_dim=WIDTH, num_experts=EXPERTS),
            token_dispatcher=dispatcher,
        )
    linear = GptOssGroupedLinear if limit else GroupedLinear
    return RoutedExperts.Config(
        w13=linear.Config(group_size=EXPERTS, in_features=HIDDEN, out_features=WIDTH, num_linears=2),
        w2=linear.Config(group_size=EXPERTS, in_features=WIDTH, out_features=HIDDEN),
        activation_fn=ClampedSwiGLU.Config(swiglu_limit=limit) if limit else SwiGLU.Config(),
        token_dispatcher=dispatcher,
    )


def split(config, group):
    """This rank's share. torchtitan's own meshes span the world, of which a test's group is only a part."""
    module, generator = config.build(), torch.Generator().manual_seed(0)
    for weight in module.parameters():
        whole = torch.randn(weight.shape, generator=generator) * 0.08
        weight.data = whole.chunk(group.size())[group.rank()].to(own_device(), torch.bfloat16)
    mesh = dist.DeviceMesh.from_group(group, own_device().type, mesh_dim_names=("ep",))
    degrees = SimpleNamespace(ep_enabled=True, ep=group.size(), get_optional_mesh=lambda _: mesh)
    if IS_0_3:
        set_spmd_backend("partial_dtensor")  # The other's all-to-all is one that gloo lacks in torch 2.11.
        module.parallelize(degrees)
    else:
        set_spmd_meshes(dense_mesh=None, sparse_mesh=mesh, dense_sp_enabled=False)
        module._parallelize(degrees)
    return module


def routed(tokens, choices=EXPERTS):
    """For each rank: its tokens, their scores, their experts among the first `choices`, and a gradient."""
    generator = torch.Generator().manual_seed(1)
    inputs = []
    for count in tokens:
        x, grad = torch.randn(2, count, HIDDEN, generator=generator).bfloat16()
        inputs.append((x, *torch.rand(count, choices, generator=generator).topk(TOP_K), grad))
    return inputs


def step(module, x, scores, ids, grad, run=None):
    x, scores = x.clone().requires_grad_(), scores.clone().requires_grad_()
    tokens = [each[None] if IS_0_3 else each for each in (x, scores, ids)]
    # As torchtitan's trainer does, since its meshes belong to a thread.
    with (
        torch.autograd.set_multithreading_enabled(False),
        mock.patch.object(dist, "all_to_all", gloo.all_to_all),
    ):
        out = (module if run is None else run)(
            *tokens, torch.bincount(ids.flatten(), minlength=EXPERTS)
        ).view_as(x)
        out.backward(grad)
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    return {"out": out, "x": x.grad, "scores": scores.grad} | gradients


def run_stock(group, x, scores, ids, grad, *, model):
    """0.3's cannot take no tokens, so every rank gets one more, which adds nothing."""
    spare = torch.arange(TOP_K, device=x.device)[None]
    x, scores, grad = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (x, scores, grad))
    results = step(split(stock_config(model), group), x, scores, torch.cat([ids, spare]), grad)
    return results | {name: results[name][:-1] for name in ("out", "x", "scores")}


def run_ours(group, *inputs, model="qwen3", dispatcher="all-to-all", recipe="fp8", **options):
    module = split(getattr(overrides, recipe)(stock_config(model, dispatcher), **options), group)
    with (
        mock.patch.object(overrides.layer, "experts", wraps=ng.moe.experts) as unsorted,
        mock.patch.object(overrides.layer, "sorted_experts", wraps=ng.moe.sorted_experts) as behind,
        # The interpreter cannot run torchao's kernel.
        mock.patch.object(padding, "fill_indices_wrapper", padding.fill_indices_cpu)
        if own_device().type == "cpu"
        else contextlib.nullcontext(),
    ):
        results = step(module, *inputs)
    if options.get("dispatch") == "narrow":
        assert (behind.call_count, [call.kwargs["group"] for call in unsorted.call_args_list]) == (0, [group])
    else:
        assert (behind.call_count, unsorted.call_count) == (1, 0)
    return results


def assert_matches_stock(world, inputs, *, model, recipe, **options):
    stock = world.run(run_stock, inputs, model=model)
    ours = world.run(run_ours, inputs, model=model, recipe=recipe, **options)
    for rank, (actual, expected) in enumerate(zip(ours, stock, strict=True)):
        assert actual.keys() == expected.keys()
        for name, want in expected.items():
            got = actual[name]
            assert (got.shape, got.dtype) == (want.shape, want.dtype), (rank, name)
            assert (got.double() - want.double()).norm() <= TOLERANCES[recipe] * want.double().norm(), (
                rank,
                name,
            )


@worlds(distributed=(2,))
@pytest.mark.parametrize(
    ("model", "recipe"),
    [("qwen3", "bf16"), ("qwen3", "fp8"), ("gpt_oss, clamping", "bf16"), ("gpt_oss", "fp8")],
)
@pytest.mark.parametrize("dispatcher", [*DISPATCHERS, "narrow"])
def test_output_and_gradients_match_stock(world, dispatcher, model, recipe):
    options = {"dispatch": "narrow"} if dispatcher == "narrow" else {"dispatcher": dispatcher}
    assert_matches_stock(world, routed([37, 24]), model=model, recipe=recipe, **options)


@worlds(kernels=(2,))
@pytest.mark.parametrize("dispatch", ["torchtitan", "narrow"])
def test_the_kernels_match_stock(world, dispatch):
    options = {"dispatch": dispatch} | ({"capacity": 128} if dispatch == "narrow" else {})
    assert_matches_stock(world, routed([37, 24]), model="gpt_oss", recipe="fp8", **options)
    assert world.launches


@worlds(distributed=(2,))
@pytest.mark.parametrize("dispatch", ["torchtitan", "narrow"])
@pytest.mark.parametrize(
    ("tokens", "choices"), [([0, 37], 4), ([24, 37], 2), ([37, 0], 2), ([0, 0], 4)], ids=str
)
def test_a_rank_may_send_no_tokens_or_receive_none(world, tokens, choices, dispatch):
    assert_matches_stock(world, routed(tokens, choices), model="gpt_oss", recipe="bf16", dispatch=dispatch)


def overflow(group, *inputs):
    with pytest.raises(ng.comm.CommError, match="rank 0 was sent 122 rows"):  # noqa: PT012
        run_ours(group, *inputs, dispatch="narrow", capacity=121)
        ng.comm.check(group)
    ng.comm.reset(group)
    return run_ours(group, *inputs, dispatch="narrow", capacity=122)["out"]


@worlds(distributed=(2,))
def test_a_token_beyond_the_capacity_is_an_error_on_every_rank(world):
    inputs = routed([37, 24], choices=2)
    expected = [each["out"] for each in world.run(run_ours, inputs, dispatch="narrow")]
    torch.testing.assert_close(world.run(overflow, inputs), expected, rtol=0, atol=0)


def checkpoint(module, policy):
    """Returns what to call. The policies look for blocks under `layers`, and for `routed_experts` in them."""
    if IS_0_3:
        model = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": module})})
        kind = activation_checkpoint.FullAC if policy == "full" else activation_checkpoint.SelectiveAC
        # It would stay disabled for every later test.
        with mock.patch.object(activation_checkpoint, "_disable_dynamo_lru_cache"):
            kind.Config().build(dump_folder="").apply(model)
        return model.layers["0"]

    class Block(Module):
        def forward(self, *arguments):
            return self.routed_experts(*arguments)

    block = Block()
    block.routed_experts = module
    kind = "FullActivationRematConfig" if policy == "full" else "DefaultActivationRematConfig"
    getattr(activation_remat, kind)().apply(
        torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": block})})
    )
    return block


def run_checkpointed(group, *inputs, dispatch, policy):
    module = split(overrides.fp8(stock_config("gpt_oss"), dispatch=dispatch), group)
    run = policy and checkpoint(module, policy)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = step(module, *inputs, run)
    return results, sum(event.name.startswith("c10d::") for event in profile.events())


@worlds(distributed=(2,))
@pytest.mark.parametrize("dispatch", ["torchtitan", "narrow"])
def test_selective_checkpointing_repeats_no_exchange_and_changes_no_bits(world, dispatch):
    plain, selective, full = (
        world.run(run_checkpointed, routed([37, 24]), dispatch=dispatch, policy=policy)
        for policy in (None, "selective", "full")
    )
    for rank in range(world.size):
        torch.testing.assert_close([selective[rank][0], full[rank][0]], [plain[rank][0]] * 2, rtol=0, atol=0)
        assert plain[rank][1] == selective[rank][1] < full[rank][1]


def run_compiled(group, *inputs, dispatch, recipe):
    """As 0.3 compiles a block: whole, around its checkpoint, with row counts that only the data decide."""
    module = split(getattr(overrides, recipe)(stock_config("gpt_oss"), dispatch=dispatch), group)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        run = torch.compile(checkpoint(module, "selective"), backend="aot_eager", fullgraph=True)
        return step(module, *inputs, run)


@pytest.mark.skipif(not IS_0_3, reason="0.4 compiles no region that holds the experts")
@worlds(distributed=(2,))
@pytest.mark.parametrize(
    ("dispatch", "recipe"), [("torchtitan", "fp8"), ("torchtitan", "auto"), ("narrow", "fp8")]
)
def test_a_compiled_block_gives_the_same_bits(world, dispatch, recipe):
    inputs, options = routed([37, 24]), {"dispatch": dispatch, "recipe": recipe}
    expected = world.run(run_ours, inputs, model="gpt_oss", **options)
    torch.testing.assert_close(world.run(run_compiled, inputs, **options), expected, rtol=0, atol=0)
