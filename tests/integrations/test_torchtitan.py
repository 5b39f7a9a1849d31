"""The override against whichever torchtitan is installed, 0.3 or 0.4."""

import copy
import importlib.metadata
import re
import runpy
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from narrowgauge.gemm import RECIPES

pytest.importorskip("torchtitan", reason="needs torchtitan")

import spmd_types.checker
from torchtitan.config import Configurable, OverrideConfig, apply_overrides, derive
from torchtitan.models.common.moe import RoutedExperts

IS_0_3 = importlib.metadata.version("torchtitan").startswith("0.3.")
only_in_0_3 = pytest.mark.skipif(not IS_0_3, reason="of a feature that torchtitan 0.4 removed")
since_0_4 = pytest.mark.skipif(IS_0_3, reason="of a feature that torchtitan 0.4 added")

if IS_0_3:
    import tyro
    from torchtitan.components.quantization.mx import _get_mxfp8_grouped_experts_cls
    from torchtitan.components.quantization.utils import swap_token_dispatcher
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims, parallel_dims
    from torchtitan.distributed import utils as distributed_utils
    from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
    from torchtitan.models.common import token_dispatcher
    from torchtitan.models.common.moe import GroupedExperts
    from torchtitan.models.common.moe_sharding import set_moe_sharding_config
    from torchtitan.protocols.model_spec import ModelSpec

    with pytest.MonkeyPatch.context() as patch:
        # The models import this name for their FSDP code, which no test here runs. torch 2.11 lacks it.
        if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
            patch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", object, raising=False)
        from torchtitan.models import gpt_oss, qwen3  # noqa: F401
        from torchtitan.models.deepseek_v3.sharding import _GROUPED_EXPERTS_PARAM_LAYOUT
        from torchtitan.models.gpt_oss.sharding import _GPT_OSS_EXPERTS_PARAM_LAYOUT
else:
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import LoRATransform, TokenDispatcherTransform
    from torchtitan.distributed import ParallelismContext
    from torchtitan.distributed.activation_remat import (
        ActivationRematConfig,
        DefaultActivationRematConfig,
        FullActivationRematConfig,
    )
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import token_dispatcher
    from torchtitan.quantization.mxfp8.experts import _get_mxfp8_grouped_linear_cls
    from torchtitan.quantization.utils import swap_token_dispatcher

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # from torchtitan's router

PREFIX = "narrowgauge.integrations.torchtitan"
# Norm of the difference from stock, which rounds to bf16 itself, over the norm.
TOLERANCES = {"auto": 0.015, "bf16": 0.015, "fp8": 0.09, "mxfp8": 0.09, "nvfp4": 0.35}
TOLERANCES |= {"mxfp4": 0.3, "nvfp4a16": 0.25}


def whole_model(name, **options):
    """0.3's spec, or 0.4's config, of a debug model."""
    family = importlib.import_module(f"torchtitan.models.{name}")
    flavor = "debugmodel_moe" if name == "qwen3" else "debugmodel"
    if IS_0_3:
        return family.model_registry(flavor, **options)
    return family.build_model_config(flavor, parallelism=ParallelismConfig(), **options)


def moe_config(name="deepseek_v3", **options):
    if IS_0_3:
        config = whole_model(name, **options).model.layers[-1].moe
        config.routed_experts.inner_experts.hidden_dim = 128
    else:
        config = whole_model(name, **options).layers[-1].feed_forward
        config.routed_experts.w13.out_features = config.routed_experts.w2.in_features = 128
        config.router.aux_loss = None  # It needs the trainer's count of tokens.
    return config


def documented_arguments():
    page = (Path(__file__).parents[2] / "docs" / "torchtitan.md").read_text()
    command = page.split("```sh")[2 if IS_0_3 else 1].split("```")[0].replace("\\\n", "")
    return shlex.split(command.split("torchtitan.train")[1])


def overridden(config, recipe, **options):
    config = copy.deepcopy(config)
    apply_overrides(OverrideConfig(imports=[(f"{PREFIX}.{recipe}", options)]), config)
    return config


def build(config, dtype=torch.float32):
    torch.manual_seed(0)
    module = config.build()
    module.init_states()
    return module.to(dtype)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def results(module, x, *routing):
    """The output and the gradients of the input and of every parameter."""
    x = x.clone().requires_grad_()
    out = local(module(x, *routing))
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out.dtype))
    return {"out": out, "x": x.grad} | {name: local(p.grad) for name, p in module.named_parameters()}


def tokens(dtype=torch.float32):
    shape = (2, 19, 256) if IS_0_3 else (38, 256)
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        assert (got.double() - want.double()).norm() < tolerance * want.double().norm(), name


@pytest.fixture
def two_ranks():
    """Be rank 0 of two on the CPU. Collectives move no data."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("model", "recipe", "dtype"),
    [
        *(("deepseek_v3", recipe, torch.float32) for recipe in RECIPES),
        ("deepseek_v3", "fp8", torch.bfloat16),
        ("qwen3", "bf16", torch.bfloat16),
        ("qwen3", "fp8", torch.float32),
        ("gpt_oss", "bf16", torch.bfloat16),
        ("gpt_oss", "fp8", torch.bfloat16),
    ],
    ids=str,
)
def test_output_and_gradients_match_stock(model, recipe, dtype):
    config = moe_config(model)
    # Shared experts would hide an error in the routed ones.
    config.shared_experts = None
    stock, fused = build(config, dtype), build(overridden(config, recipe), dtype)
    assert_close(results(fused, tokens(dtype)), results(stock, tokens(dtype)), TOLERANCES[recipe])
    torch.testing.assert_close(dict(fused.named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_layer_is_one_fused_call(recipe, options, monkeypatch):
    fused = build(overridden(moe_config(), recipe, **options))
    recipes = []

    def experts(x, *operands, recipe, exact, **_):
        recipes.append((recipe, exact))
        return torch.zeros_like(x)

    monkeypatch.setattr(f"{PREFIX}.layer.experts", experts)
    assert torch.equal(fused(tokens()), fused.shared_experts(tokens()))
    assert recipes == [(recipe, bool(options))]


def test_exact_is_not_taken_from_a_string():
    with pytest.raises(TypeError, match="exact must be true or false; got 'false'"):
        overridden(moe_config(), "mxfp8", exact="false")


@pytest.mark.parametrize("needs_grad", [False, True])
def test_adding_to_the_result_in_place_keeps_the_hooks_of_fsdp(needs_grad, two_ranks):
    moe, x = build(overridden(moe_config(), "bf16")), tokens().requires_grad_(needs_grad)
    scores, ids = (each.detach() for each in moe.router(x)[:2])
    routed = torch.distributed.fsdp.fully_shard(moe.routed_experts, mesh=dist.init_device_mesh("cpu", (2,)))
    out = routed(x, scores, ids, None)
    assert out._base is None
    out += x
    out.sum().backward()
    assert all(isinstance(weight.grad, DTensor) for weight in routed.parameters())


@only_in_0_3
def test_flat_tokens_give_the_same_result():
    moe = build(overridden(moe_config(), "bf16"))
    scores, ids, _ = moe.router(tokens())
    batched = moe.routed_experts(tokens(), scores, ids, None)
    flat = moe.routed_experts(tokens().flatten(0, 1), scores.flatten(0, 1), ids.flatten(0, 1), None)
    assert torch.equal(flat, batched.flatten(0, 1))


def test_initial_state_is_that_of_stock():
    config = moe_config()
    fused, stock = build(overridden(config, "fp8")), build(config)
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=0, atol=0)


@only_in_0_3
@pytest.mark.parametrize("policy", ["full", "selective"])
def test_activation_checkpointing_changes_no_bits(policy, monkeypatch):
    # It would stay disabled for every later test.
    monkeypatch.setattr(
        "torchtitan.distributed.activation_checkpoint._disable_dynamo_lru_cache", lambda: None
    )
    config = overridden(moe_config(), "bf16")
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": build(config)})})
    (FullAC if policy == "full" else SelectiveAC).Config().build(dump_folder="").apply(model)
    actual, expected = results(model.layers["0"], tokens()), results(build(config), tokens())
    torch.testing.assert_close(list(actual.values()), list(expected.values()), rtol=0, atol=0)


@since_0_4
@pytest.mark.parametrize(("policy", "runs"), [("full", 2), ("default", 2), ("save all", 1)])
def test_remat_follows_the_policy_of_the_projections_and_changes_no_bits(policy, runs, monkeypatch):
    config = overridden(moe_config(), "bf16")
    expected = results(build(config), tokens(torch.float32))
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": build(config)})})
    policies = {"full": FullActivationRematConfig(), "default": DefaultActivationRematConfig()}
    policies.get(policy, ActivationRematConfig(save_regions=["*"])).apply(model)
    experts = mock.Mock(wraps=sys.modules[PREFIX].layer.experts)
    monkeypatch.setattr(f"{PREFIX}.layer.experts", experts)
    torch.testing.assert_close(results(model.layers["0"], tokens()), expected, rtol=0, atol=0)
    assert experts.call_count == runs


@since_0_4
def test_padding_is_computed_as_in_stock():
    config, mask = moe_config(), torch.arange(38) % 3 == 0
    config.shared_experts = None
    outputs = [
        build(each)(tokens(), padding_mask_T=mask)[mask] for each in (overridden(config, "bf16"), config)
    ]
    assert_close({"out": outputs[0]}, {"out": outputs[1]}, TOLERANCES["bf16"])


@only_in_0_3
def test_the_documented_command_replaces_every_layer(monkeypatch):
    @dataclass(kw_only=True, slots=True)
    class Job(Configurable.Config):
        """The fields of `Trainer.Config` that the command needs. The trainer has many dependencies."""

        model_spec: tyro.conf.Suppress[ModelSpec]
        hf_assets_path: str = "."
        override: OverrideConfig = field(default_factory=OverrideConfig)

    registry = SimpleNamespace(qwen3_moe_debug=lambda: Job(model_spec=whole_model("qwen3")))
    monkeypatch.setitem(sys.modules, "torchtitan.models.qwen3.config_registry", registry)
    job = ConfigManager().parse_args(documented_arguments())
    apply_overrides(job.override, job)
    with torch.device("meta"):
        model, stock = job.model_spec.model.build(), whole_model("qwen3").model.build()
    model.verify_module_protocol()
    assert [layer.moe.routed_experts.recipe for layer in model.layers.values()] == ["fp8"] * 8
    assert list(model.state_dict()) == list(stock.state_dict())


@only_in_0_3
@pytest.mark.parametrize("spmd_backend", ["spmd_types", "partial_dtensor"])
@pytest.mark.parametrize("model", ["deepseek_v3", "gpt_oss"])
def test_a_tensor_parallel_rank_matches_stock(model, spmd_backend, two_ranks, monkeypatch):
    config = moe_config(model)
    scores, ids, _ = build(config).router(tokens())
    x = tokens(torch.bfloat16 if model == "gpt_oss" else torch.float32)  # Its stock experts take no other.
    counts = torch.bincount(ids.flatten(), minlength=config.num_experts)
    layout = _GPT_OSS_EXPERTS_PARAM_LAYOUT if model == "gpt_oss" else _GROUPED_EXPERTS_PARAM_LAYOUT
    set_moe_sharding_config(config, enable_ep=False, enable_sp=False, expert_param_layout=layout)
    monkeypatch.setattr(parallel_dims, "device_type", "cpu")
    monkeypatch.setattr(distributed_utils, "_spmd_backend", spmd_backend)
    dims = ParallelDims(1, 1, cp=1, tp=2, pp=1, ep=1, world_size=2, spmd_backend=spmd_backend)
    dims.build_mesh()

    def run(config):
        module = config.routed_experts.build()
        module.parallelize(dims)
        assert local(next(module.parameters())).shape == (8, 128 if model == "gpt_oss" else 64, 256)
        torch.manual_seed(0)
        for weight in module.parameters():
            local(weight.detach()).normal_(std=0.05)
        leaf = scores.detach().requires_grad_()
        with distributed_utils.get_spmd_context(parallel_dims=dims)():
            return results(module, x, leaf, ids, counts) | {"scores": leaf.grad}

    assert_close(run(overridden(config, "bf16")), run(config), TOLERANCES["bf16"])


def test_expert_parallelism_without_a_dispatcher_for_it_is_refused():
    config = moe_config()
    routed = config.routed_experts
    routed.token_dispatcher = derive(routed.token_dispatcher, token_dispatcher.LocalTokenDispatcher.Config)
    fused = overridden(config, "fp8").routed_experts.build()
    degrees = {"dp_replicate": 1, "dp_shard": 2, "cp": 1, "tp": 1, "pp": 1, "ep": 2, "world_size": 2}
    if IS_0_3:
        parallelize, context = fused.parallelize, ParallelDims(**degrees)
    else:
        parallelize, context = (
            fused._parallelize,
            ParallelismContext(**degrees, enable_sequence_parallel=False),
        )
    with pytest.raises(ValueError, match="expert_parallel_degree 1, got 2"):
        parallelize(context)


def test_a_shard_of_the_experts_is_refused(two_ranks):
    fused, mesh = build(overridden(moe_config(), "fp8")), dist.init_device_mesh("cpu", (2,))
    for child in fused.routed_experts.children():
        for name, weight in list(child.named_parameters()):
            setattr(child, name, torch.nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    with pytest.raises(ValueError, match="all 8 experts on each rank, got 4"):
        fused(tokens())


def test_spmd_type_checking_is_refused():
    moe = build(overridden(moe_config(), "fp8"))
    x = tokens()
    scores, ids, _ = moe.router(x)
    with spmd_types.checker.typecheck(), pytest.raises(ValueError, match="spmd_typechecking"):
        moe.routed_experts(x, scores, ids, None)


@since_0_4
def test_clamped_swiglu_matches_stock():
    from torchtitan.models.common.activation import ClampedSwiGLU

    config = moe_config()
    config.shared_experts = None
    plain = build(overridden(config, "bf16"))(tokens())
    # No bfloat16 value equals this limit. Exactly at one, the gradient depends on the release of torch.
    config.routed_experts.activation_fn = ClampedSwiGLU.Config(swiglu_alpha=3.0, swiglu_limit=0.2499)
    fused, stock = (results(build(each), tokens()) for each in (overridden(config, "bf16"), config))
    assert_close(fused, stock, TOLERANCES["bf16"])
    assert (fused["out"] - plain).norm() > plain.norm() / 2


@since_0_4
def test_another_activation_is_refused():
    with pytest.raises(ValueError, match=r"needs SwiGLU\.Config or ClampedSwiGLU\.Config, got SiTUGLU"):
        overridden(whole_model("kimi_k3"), "fp8")


@since_0_4
def test_a_norm_of_each_expert_output_is_refused():
    config = moe_config()
    config.routed_experts.output_postprocess = whole_model("qwen3").norm
    with pytest.raises(ValueError, match="without output_postprocess, got a RMSNorm"):
        overridden(config, "fp8")


@since_0_4
def test_adapters_of_the_experts_are_refused():
    config = LoRATransform(target_modules=["routed_experts.w2"]).transform(moe_config())
    with pytest.raises(ValueError, match="stock SwiGLU experts"):
        overridden(config, "fp8")


def with_dispatcher(name):
    if IS_0_3:
        return moe_config(moe_comm_backend=name.lower())
    chosen = getattr(token_dispatcher, f"{name}TokenDispatcher")
    return TokenDispatcherTransform(dispatcher=chosen, num_max_tokens_per_rank=64).transform(moe_config())


@pytest.mark.parametrize("dispatcher", ["DeepEP", "HybridEP", *(["minimal_async_ep"] if IS_0_3 else [])])
def test_other_dispatchers_are_kept_and_never_replaced(dispatcher):
    config = with_dispatcher(dispatcher)
    fused = overridden(config, "fp8").routed_experts
    assert (fused.recipe, fused.token_dispatcher) == ("fp8", config.routed_experts.token_dispatcher)
    with pytest.raises(ValueError, match=r"all-to-all dispatcher only, got \w+EPTokenDispatcher"):
        overridden(config, "fp8", dispatch="narrow")


def test_a_dispatcher_that_may_drop_tokens_is_reported():
    config = with_dispatcher("HybridEP")
    config.routed_experts.token_dispatcher.non_blocking_capacity_factor = 0.25
    with pytest.warns(UserWarning, match="HybridEP drops the tokens that do not fit"):
        overridden(config, "fp8")


def test_a_dispatcher_that_pads_runs_without_expert_parallelism_too(monkeypatch):
    from torchao.prototype.moe_training.ep import kernels

    monkeypatch.setattr(kernels, "fill_indices_wrapper", kernels.fill_indices_cpu)
    config, x = moe_config("gpt_oss"), tokens(torch.bfloat16)
    stock = results(build(config, x.dtype), x)
    swap_token_dispatcher(config.routed_experts, pad_multiple=32)
    fused = build(overridden(config, "bf16"), x.dtype)
    dispatcher = fused.routed_experts.token_dispatcher
    with mock.patch.object(dispatcher, "dispatch", wraps=dispatcher.dispatch) as dispatch:
        assert_close(results(fused, x), stock, TOLERANCES["bf16"])
    dispatch.assert_called_once()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dispatch": "deepep"}, ValueError, "dispatch must be .*narrow.*deepep"),
        ({"capacity": 1024}, ValueError, 'capacity needs dispatch="narrow"'),
        ({"dispatch": "narrow", "capacity": 0}, ValueError, "capacity must be"),
        ({"dispatch": "narrow", "capacity": 1.5}, (TypeError, ValueError), "capacity must be"),
        ({"expert_capacity": 8}, TypeError, "expert_capacity"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_the_model_is_built(options, error, message):
    with pytest.raises(error, match=message):
        overridden(moe_config(), "fp8", **options)


def test_quantized_experts_are_refused():
    # The two steps of the MXFP8 converter, which itself needs torchao and a Blackwell GPU.
    config = moe_config()
    routed = config.routed_experts
    swap_token_dispatcher(routed, pad_multiple=32)
    if IS_0_3:
        quantized = _get_mxfp8_grouped_experts_cls(GroupedExperts)
        routed.inner_experts = derive(routed.inner_experts, quantized.Config)
    else:
        routed.w2 = derive(routed.w2, _get_mxfp8_grouped_linear_cls(GroupedLinear).Config)
    with pytest.raises(ValueError, match=r"got .*MXFP8Grouped"):
        overridden(config, "fp8")


@pytest.mark.parametrize("version", ["0.2.2", "0.5.0.dev20270101", "0.0.0+unknown"])
def test_an_untested_release_is_told_which_are_tested(version, monkeypatch):
    package = importlib.import_module(PREFIX).__file__
    monkeypatch.setattr("torchtitan.__version__", version)
    # The overrides are registered already.
    monkeypatch.setattr("torchtitan.config.override", lambda **_: lambda factory: factory)
    told = re.escape(f"tested with torchtitan 0.3 to 0.4, and this is {version}")
    with pytest.warns(UserWarning, match=told):
        runpy.run_path(package)
    monkeypatch.delattr("torchtitan.models.common.moe.RoutedExperts")
    with pytest.raises(ImportError, match=f"{told}.*RoutedExperts"):
        runpy.run_path(package)


def test_a_subclass_of_the_layer_is_refused():
    class ScoresFirst(RoutedExperts):
        @dataclass(kw_only=True, slots=True)
        class Config(RoutedExperts.Config):
            pass

    config = moe_config()
    config.routed_experts = derive(config.routed_experts, ScoresFirst.Config)
    with pytest.raises(ValueError, match=r"needs RoutedExperts\.Config, got .*ScoresFirst"):
        overridden(config, "fp8")


def test_a_second_override_of_the_experts_is_refused():
    older = "torchtitan.overrides.fused_swiglu.fused_grouped_experts"
    imports = [f"{PREFIX}.fp8", older if IS_0_3 else "torchtitan_recipes.overrides.fused_swiglu.fused_swiglu"]
    with pytest.raises(ValueError, match="Nested overrides"):
        apply_overrides(OverrideConfig(imports=imports), moe_config())
