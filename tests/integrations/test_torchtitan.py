import copy
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from narrowgauge.gemm import RECIPES

pytest.importorskip("torchtitan", reason="needs torchtitan 0.3.0")

import tyro
from torchtitan.components.quantization.mx import _get_mxfp8_grouped_experts_cls
from torchtitan.components.quantization.utils import swap_token_dispatcher
from torchtitan.config import ConfigManager, Configurable, OverrideConfig, apply_overrides, derive
from torchtitan.distributed import ParallelDims, parallel_dims
from torchtitan.distributed import utils as distributed_utils
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.models.common.moe import GroupedExperts, RoutedExperts
from torchtitan.models.common.moe_sharding import set_moe_sharding_config
from torchtitan.protocols.model_spec import ModelSpec

with pytest.MonkeyPatch.context() as patch:
    # The models import this name for their FSDP code, which no test here runs. torch 2.11 lacks it.
    if not hasattr(torch.distributed.fsdp, "DataParallelMeshDims"):
        patch.setattr(torch.distributed.fsdp, "DataParallelMeshDims", object, raising=False)
    from torchtitan.models import deepseek_v3, gpt_oss, qwen3
    from torchtitan.models.deepseek_v3.sharding import _GROUPED_EXPERTS_PARAM_LAYOUT

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")  # from torchtitan's router

PREFIX = "narrowgauge.integrations.torchtitan"
MODELS = {
    "qwen3": (qwen3, "debugmodel_moe"),
    "deepseek_v3": (deepseek_v3, "debugmodel"),
    "gpt_oss": (gpt_oss, "debugmodel"),
}
# Norm of the difference from stock, which rounds to bf16 itself, over the norm.
TOLERANCES = {"bf16": 0.015, "fp8": 0.09, "mxfp8": 0.09, "nvfp4": 0.35}


def model_spec(name, **options):
    family, flavor = MODELS[name]
    return family.model_registry(flavor, **options)


def moe_config(name="deepseek_v3", **options):
    config = model_spec(name, **options).model.layers[-1].moe
    config.routed_experts.inner_experts.hidden_dim = 128
    return config


def overridden(config, recipe):
    config = copy.deepcopy(config)
    apply_overrides(OverrideConfig(imports=[f"{PREFIX}.{recipe}"]), config)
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
    return torch.randn(2, 19, 256, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), name
        assert (got.double() - want.double()).norm() < tolerance * want.double().norm(), name


@pytest.fixture
def two_ranks(monkeypatch):
    """Be rank 0 of two on the CPU. Collectives move no data."""
    monkeypatch.setattr(parallel_dims, "device_type", "cpu")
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
    ],
    ids=str,
)
def test_output_and_gradients_match_stock(model, recipe, dtype):
    config = moe_config(model)
    # Shared experts would hide an error in the routed ones.
    config.shared_experts = None
    stock, fused = build(config, dtype), build(overridden(config, recipe), dtype)
    assert_close(results(fused, tokens(dtype)), results(stock, tokens(dtype)), TOLERANCES[recipe])
    assert torch.equal(fused.tokens_per_expert_E, stock.tokens_per_expert_E)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_layer_is_one_fused_call(recipe, monkeypatch):
    fused = build(overridden(moe_config(), recipe))
    recipes = []

    def experts(x, *operands, recipe):
        recipes.append(recipe)
        return torch.zeros_like(x)

    monkeypatch.setattr(f"{PREFIX}.experts", experts)
    assert torch.equal(fused(tokens()), fused.shared_experts(tokens()))
    assert recipes == [recipe]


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


@pytest.mark.parametrize("policy", [FullAC, SelectiveAC])
def test_activation_checkpointing_changes_no_bits(policy, monkeypatch):
    # It would stay disabled for every later test.
    monkeypatch.setattr(
        "torchtitan.distributed.activation_checkpoint._disable_dynamo_lru_cache", lambda: None
    )
    config = overridden(moe_config(), "bf16")
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict({"0": build(config)})})
    policy.Config().build(dump_folder="").apply(model)
    actual, expected = results(model.layers["0"], tokens()), results(build(config), tokens())
    torch.testing.assert_close(list(actual.values()), list(expected.values()), rtol=0, atol=0)


def test_the_documented_command_replaces_every_layer(monkeypatch):
    @dataclass(kw_only=True, slots=True)
    class Job(Configurable.Config):
        """The fields of `Trainer.Config` that the command needs. The trainer has many dependencies."""

        model_spec: tyro.conf.Suppress[ModelSpec]
        hf_assets_path: str = "."
        override: OverrideConfig = field(default_factory=OverrideConfig)

    registry = SimpleNamespace(qwen3_moe_debug=lambda: Job(model_spec=model_spec("qwen3")))
    monkeypatch.setitem(sys.modules, "torchtitan.models.qwen3.config_registry", registry)
    page = (Path(__file__).parents[2] / "docs" / "torchtitan.md").read_text()
    command = page.split("```sh")[1].split("```")[0].replace("\\\n", "")
    job = ConfigManager().parse_args(shlex.split(command.split("torchtitan.train")[1]))
    apply_overrides(job.override, job)
    with torch.device("meta"):
        model, stock = job.model_spec.model.build(), model_spec("qwen3").model.build()
    model.verify_module_protocol()
    assert [layer.moe.routed_experts.recipe for layer in model.layers.values()] == ["fp8"] * 8
    assert list(model.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize("spmd_backend", ["spmd_types", "partial_dtensor"])
def test_a_tensor_parallel_rank_matches_stock(spmd_backend, two_ranks, monkeypatch):
    config = moe_config()
    x = tokens()
    scores, ids, _ = build(config).router(x)
    counts = torch.bincount(ids.flatten(), minlength=config.num_experts)
    set_moe_sharding_config(
        config, enable_ep=False, enable_sp=False, expert_param_layout=_GROUPED_EXPERTS_PARAM_LAYOUT
    )
    monkeypatch.setattr(distributed_utils, "_spmd_backend", spmd_backend)
    dims = ParallelDims(1, 1, cp=1, tp=2, pp=1, ep=1, world_size=2, spmd_backend=spmd_backend)
    dims.build_mesh()

    def run(config):
        module = config.routed_experts.build()
        module.parallelize(dims)
        assert local(module.inner_experts.w1_EFD).shape == (8, 64, 256)
        torch.manual_seed(0)
        for weight in module.parameters():
            local(weight.detach()).normal_(std=0.05)
        leaf = scores.detach().requires_grad_()
        with distributed_utils.get_spmd_context(parallel_dims=dims)():
            return results(module, x, leaf, ids, counts) | {"scores": leaf.grad}

    assert_close(run(overridden(config, "bf16")), run(config), TOLERANCES["bf16"])


def test_expert_parallelism_is_refused():
    fused = overridden(moe_config(), "fp8").build()
    with pytest.raises(ValueError, match="expert_parallel_degree 1, got 2"):
        fused.parallelize(ParallelDims(1, 2, cp=1, tp=1, pp=1, ep=2, world_size=2))


def test_a_shard_of_the_experts_is_refused(two_ranks):
    fused = build(overridden(moe_config(), "fp8"))
    inner, mesh = fused.routed_experts.inner_experts, dist.init_device_mesh("cpu", (2,))
    for name, weight in list(inner.named_parameters()):
        setattr(inner, name, torch.nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    with pytest.raises(ValueError, match="all 8 experts on each rank, got 4"):
        fused(tokens())


def test_spmd_type_checking_is_refused():
    moe = build(overridden(moe_config(), "fp8"))
    x = tokens()
    scores, ids, _ = moe.router(x)
    checking = distributed_utils.get_spmd_context(spmd_typechecking=True)
    with checking(), pytest.raises(ValueError, match="spmd_typechecking"):
        moe.routed_experts(x, scores, ids, None)


def test_gpt_oss_is_refused():
    with pytest.raises(ValueError, match=r"needs GroupedExperts\.Config, got GptOssGroupedExperts"):
        overridden(moe_config("gpt_oss"), "fp8")


@pytest.mark.parametrize("dispatcher", ["deepep", "hybridep", "minimal_async_ep"])
def test_other_dispatchers_are_refused(dispatcher):
    with pytest.raises(ValueError, match=r"got \w+EPTokenDispatcher"):
        overridden(moe_config(moe_comm_backend=dispatcher), "fp8")


def test_quantized_experts_are_refused():
    # The two steps of the MXFP8 converter, which itself needs torchao and a Blackwell GPU.
    config = moe_config()
    routed = config.routed_experts
    swap_token_dispatcher(routed, pad_multiple=32)
    with pytest.raises(ValueError, match="got TorchAOTokenDispatcher"):
        overridden(config, "fp8")
    routed.inner_experts = derive(routed.inner_experts, _get_mxfp8_grouped_experts_cls(GroupedExperts).Config)
    with pytest.raises(ValueError, match="MXFP8GroupedExperts"):
        overridden(config, "fp8")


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
    imports = [f"{PREFIX}.fp8", "torchtitan.overrides.fused_swiglu.fused_grouped_experts"]
    with pytest.raises(ValueError, match="Nested overrides"):
        apply_overrides(OverrideConfig(imports=imports), moe_config())
