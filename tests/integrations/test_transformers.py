import copy
import importlib.util
import inspect
import sys
import types

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.integrations import moe as interface
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.openai_privacy_filter.modeling_openai_privacy_filter import (
    OpenAIPrivacyFilterExperts,
)
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import narrowgauge as ng
from narrowgauge.integrations.transformers import enable, layers, split_experts
from support.paths import watching_paths
from support.synchronization import forbidding_synchronization

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 75, 160, 96, 5, 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Norm of the error over the norm. FP8 rounds the operands of two products in a row.
TOLERANCES = {"narrowgauge": 0.12, "narrowgauge_bf16": 0.02}

LAYOUTS = {
    "default": (
        Qwen3MoeExperts,
        transformers.Qwen3MoeConfig(num_experts=EXPERTS, moe_intermediate_size=WIDTH),
    ),
    "gelu": (
        Qwen3MoeExperts,
        transformers.Qwen3MoeConfig(num_experts=EXPERTS, moe_intermediate_size=WIDTH, hidden_act="gelu"),
    ),
    "interleaved": (
        GptOssExperts,
        transformers.GptOssConfig(num_local_experts=EXPERTS, intermediate_size=WIDTH),
    ),
    "transposed": (
        OpenAIPrivacyFilterExperts,
        transformers.OpenAIPrivacyFilterConfig(num_local_experts=EXPERTS, intermediate_size=WIDTH),
    ),
    "ungated": (
        NemotronHExperts,
        transformers.NemotronHConfig(n_routed_experts=EXPERTS, moe_intermediate_size=WIDTH),
    ),
    "clamped": (
        DeepseekV4Experts,
        transformers.DeepseekV4Config(n_routed_experts=EXPERTS, moe_intermediate_size=WIDTH),
    ),
}


class NormedExperts(Qwen3MoeExperts):
    """A norm with a weight for each expert, as Ergo's. Without an epsilon, it makes NaN of a row of zeros."""

    def __init__(self, config):
        super().__init__(config)
        self.has_post_expert_norm = True
        self.gains = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN))

    def _apply_post_expert_norm(self, rows, expert_ids):
        return rows / rows.norm(dim=1, keepdim=True) * self.gains[expert_ids]

    def forward(self, x, ids, weights):
        if self.config._experts_implementation != "eager":
            return super().forward(x, ids, weights)
        ones = torch.ones_like(weights[:, :1])
        outputs = [Qwen3MoeExperts.forward(self, x, column[:, None], ones) for column in ids.T]
        normed = torch.stack(list(map(self._apply_post_expert_norm, outputs, ids.T)), 1)
        return (normed * weights[..., None]).sum(1)


class Swish(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        return x * torch.sigmoid(x + self.shift)


class LearnedExperts(Qwen3MoeExperts):
    """An activation with a parameter."""

    def __init__(self, config):
        super().__init__(config)
        self.act_fn = Swish()


LAYOUTS["normed"] = (NormedExperts, LAYOUTS["default"][1])
LAYOUTS["learned"] = (LearnedExperts, LAYOUTS["default"][1])


def make_experts(layout, implementation, device):
    module, config = LAYOUTS[layout]
    config = copy.deepcopy(config)
    config.hidden_size = HIDDEN
    config._experts_implementation = implementation
    experts = module(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in experts.named_parameters():
        weight.data.normal_(std=0.5 if "bias" in name else HIDDEN**-0.5, generator=generator)
    return experts.to(device)


def make_inputs(device, tokens=TOKENS):
    """Expert 0 gets no tokens, and some tokens name one expert twice."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, HIDDEN, generator=generator)
    ids = torch.randint(1, EXPERTS, (tokens, TOP_K), generator=generator)
    weights = torch.rand(tokens, TOP_K, generator=generator)
    return x.to(device), ids.to(device), weights.to(device)


def differentiate(experts, x, ids, weights):
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    output = experts(leaves["x"], ids, leaves["weights"])
    leaves |= dict(experts.named_parameters())
    incoming = torch.arange(output.numel(), device=x.device).view(output.shape).sin().to(output.dtype)
    gradients = torch.autograd.grad(output, list(leaves.values()), incoming)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_near(actual, expected, tolerance):
    for (name, value), reference in zip(actual.items(), expected.values(), strict=True):
        assert value.shape == reference.shape
        error = (value.float() - reference).norm() / reference.norm()
        assert error < tolerance, f"{name} is off by {error:.4f}"


def assert_same_bits(actual, expected):
    for name, value in actual.items():
        assert torch.equal(value, expected[name]), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("implementation", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_eager_experts(layout, implementation, device):
    inputs = make_inputs(device)
    actual = differentiate(make_experts(layout, implementation, device), *inputs)
    expected = differentiate(make_experts(layout, "eager", device), *inputs)
    assert_near(actual, expected, TOLERANCES[implementation])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_but_norms_and_unknown_gates_are_fused_as_reported(layout):
    experts = make_experts(layout, "eager", "cpu")
    (report,) = enable(experts).layers
    with watching_paths() as paths:
        out = experts(*make_inputs("cpu"))
    assert paths == [report.path] == ["unfused" if layout in ("normed", "learned") else "fused"]
    assert out._base is None


@pytest.mark.parametrize("exact", [False, True])
def test_exact_reaches_the_layer(exact):
    experts, inputs = make_experts("default", "eager", "cpu"), make_inputs("cpu")
    enable(experts, recipe="mxfp8", exact=exact)
    assert experts.config._experts_implementation == "narrowgauge_mxfp8" + "_exact" * exact
    weights = experts.gate_up_proj, experts.down_proj
    same, other = (
        ng.moe.experts(*inputs, *weights, recipe="mxfp8", exact=each) for each in (exact, not exact)
    )
    assert torch.equal(experts(*inputs), same)
    assert not torch.equal(same, other)


def test_a_gate_set_on_one_module_is_obeyed():
    experts = make_experts("default", "narrowgauge", "cpu")
    experts._apply_gate = lambda hidden: hidden[:, :WIDTH] * 0
    assert not experts(*make_inputs("cpu")).any()


def test_transposed_swiglu_weights_give_the_same_bits():
    experts, inputs = make_experts("default", "narrowgauge", "cpu"), make_inputs("cpu")
    expected = differentiate(experts, *inputs)
    experts.is_transposed = True
    for name, weight in experts.named_parameters():
        weight.data, expected[name] = weight.data.mT.contiguous(), expected[name].mT
    assert_same_bits(differentiate(experts, *inputs), expected)


def test_the_names_select_different_recipes():
    inputs = make_inputs("cpu")
    names = ["narrowgauge_bf16", "narrowgauge", "narrowgauge_mxfp8", "narrowgauge_nvfp4"]
    bf16, fp8, mxfp8, nvfp4 = (make_experts("default", name, "cpu")(*inputs) for name in names)
    for first, second, least, most in (
        (fp8, bf16, 0.02, 0.12),
        (mxfp8, fp8, 0.02, 0.15),
        (nvfp4, bf16, 0.12, 0.4),
    ):
        assert least < (first - second).norm() / second.norm() < most


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["autocast", "bf16 weights"])
@pytest.mark.parametrize("layout", ["default", "interleaved"])
def test_the_output_has_the_input_dtype(layout, precision, device):
    x, ids, weights = make_inputs(device)
    expected = differentiate(make_experts(layout, "eager", device), x, ids, weights)
    experts = make_experts(layout, "narrowgauge", device)
    if precision == "bf16 weights":
        experts, x = experts.bfloat16(), x.bfloat16()
    else:
        experts.forward = torch.autocast(device, dtype=torch.bfloat16)(experts.forward)
    actual = differentiate(experts, x, ids, weights.bfloat16())
    assert actual["output"].dtype == x.dtype
    assert_near(actual, expected, TOLERANCES["narrowgauge"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("implementation", TOLERANCES)
@pytest.mark.parametrize("sentinel", [EXPERTS, -1])
@pytest.mark.parametrize("layout", ["default", "interleaved", "ungated", "normed", "learned"])
def test_sentinel_slots_contribute_exact_zeros(layout, sentinel, implementation, device):
    x, ids, weights = make_inputs(device)
    unrouted = torch.zeros_like(ids, dtype=torch.bool)
    unrouted[:10] = True
    unrouted[::2, 1] = True
    expected = differentiate(make_experts(layout, "eager", device), x, ids, weights.masked_fill(unrouted, 0))
    expected["weights"].masked_fill_(unrouted, 0)
    x[:10] = torch.nan
    actual = differentiate(
        make_experts(layout, implementation, device),
        x,
        ids.masked_fill(unrouted, sentinel),
        weights.masked_fill(unrouted, torch.nan),
    )
    assert_near(actual, expected, TOLERANCES[implementation])
    assert not actual["output"][:10].any()
    assert not actual["x"][:10].any()
    assert not actual["weights"][unrouted].any()


@pytest.mark.parametrize("device", DEVICES)
def test_no_tokens(device):
    results = differentiate(make_experts("default", "narrowgauge", device), *make_inputs(device, tokens=0))
    assert results["output"].shape == (0, HIDDEN)
    assert not results["down_proj"].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_compiles_as_one_graph(layout, device):
    torch.compiler.reset()
    experts, inputs = make_experts(layout, "narrowgauge", device), make_inputs(device)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_near(differentiate(compiled, *inputs), differentiate(experts, *inputs), 1e-3)


@pytest.mark.gpu
def test_repeats_give_the_same_bits_without_waiting_for_the_gpu():
    experts, inputs = make_experts("interleaved", "narrowgauge", "cuda"), make_inputs("cuda", tokens=4096)
    first = differentiate(experts, *inputs)
    for _ in range(10):
        with forbidding_synchronization():
            repeat = differentiate(experts, *inputs)
        assert_same_bits(repeat, first)


@pytest.mark.parametrize("implementation", TOLERANCES)
@pytest.mark.parametrize(
    ("config_class", "sizes"),
    [
        (transformers.Qwen3MoeConfig, {"num_experts": 4, "moe_intermediate_size": 32}),
        (transformers.MixtralConfig, {"num_local_experts": 4, "intermediate_size": 32}),
        (transformers.GptOssConfig, {"num_local_experts": 4, "intermediate_size": 32, "head_dim": 16}),
        (transformers.OlmoeConfig, {"num_experts": 4, "intermediate_size": 32, "eos_token_id": 0}),
        (
            transformers.DeepseekV3Config,
            {"n_routed_experts": 4, "moe_intermediate_size": 32, "first_k_dense_replace": 0}
            | {"n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16},
        ),
        (
            transformers.NemotronHConfig,
            {"n_routed_experts": 4, "moe_intermediate_size": 32, "layers_block_type": ["moe"]}
            | {"moe_shared_expert_intermediate_size": 32},
        ),
    ],
)
def test_one_call_switches_a_whole_model(config_class, sizes, implementation):
    # With one layer, rounding cannot change the routing.
    config = config_class(
        vocab_size=64,
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        use_cache=False,
        num_experts_per_tok=2,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    ids = torch.randint(64, (2, 24))

    def run(name):
        model.set_experts_implementation(name)
        model.zero_grad()
        output = model(ids, labels=ids)
        output.loss.backward()
        return {"logits": output.logits, **{name: weight.grad for name, weight in model.named_parameters()}}

    actual, expected = run(implementation), run("eager")
    assert not torch.equal(actual["logits"], expected["logits"])
    assert_near(actual, expected, TOLERANCES[implementation])


@pytest.fixture
def mesh():
    """As the last of five ranks, which never communicates. Split experts run in a file of their own."""
    dist.init_process_group("fake", store=FakeStore(), rank=EXPERTS - 1, world_size=EXPERTS)
    yield init_device_mesh("cpu", (EXPERTS,))
    dist.destroy_process_group()


def test_a_rank_keeps_only_its_own_experts(mesh):
    experts = make_experts("default", "narrowgauge", "cpu")
    experts.down_proj.requires_grad_(False)
    whole = dict(experts.named_parameters())
    split_experts(experts, mesh)
    for name, weight in experts.named_parameters():
        assert (weight.shape, weight.requires_grad) == (whole[name].shape, whole[name].requires_grad)
        assert torch.equal(weight.to_local(), whole[name][-1:])
        assert weight.to_local().untyped_storage().nbytes() == whole[name].nbytes // EXPERTS
    with pytest.raises(ValueError, match="already sharded"):
        split_experts(experts, mesh)


def test_experts_that_are_not_switched_leave_the_model_whole(mesh):
    first = make_experts("default", "narrowgauge", "cpu")
    with pytest.raises(ValueError, match="set_experts_implementation"):
        split_experts(torch.nn.Sequential(first, make_experts("default", "eager", "cpu")), mesh)
    assert type(first.down_proj) is torch.nn.Parameter


def test_experts_with_adapters_leave_the_model_whole(mesh):
    model = torch.nn.ModuleDict(
        {name: make_experts("default", "narrowgauge", "cpu") for name in ("a", "experts")}
    )
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]), model
    )
    with pytest.raises(ValueError, match=r"experts\.base_layer has adapters"):
        split_experts(model, mesh)
    assert type(model.a.down_proj) is torch.nn.Parameter


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("layout", ["default", "interleaved", "normed"])
def test_adding_to_the_result_in_place_keeps_the_hooks_of_fsdp(layout, needs_grad, mesh):
    experts, (x, ids, weights) = make_experts(layout, "narrowgauge_bf16", "cpu"), make_inputs("cpu")
    fully_shard(experts, mesh=mesh, reshard_after_forward=True)
    out = experts(x.requires_grad_(needs_grad), ids, weights)
    out += x
    out.sum().backward()
    assert all(isinstance(weight.grad, DTensor) for weight in experts.parameters())


def assert_refused_when_compiled(experts, message):
    # Dynamo wraps the error in one of its own.
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=message):
        torch.compile(experts, fullgraph=True, backend="eager")(*make_inputs("cpu"))


def with_hook(experts):
    experts.__class__ = type("Hooked", (Qwen3MoeExperts,), {"_apply_shift": lambda self, rows: rows + 1})


ADDITIONS = {
    "has_shift": lambda experts: setattr(experts, "has_shift", True),
    "down_proj_bias": lambda experts: setattr(experts, "down_proj_bias", torch.nn.Parameter(torch.ones(1))),
    "down_proj_scale": lambda experts: experts.register_buffer("down_proj_scale", torch.ones(1)),
    "pre_norm": lambda experts: experts.add_module("pre_norm", torch.nn.RMSNorm(HIDDEN)),
    "_apply_shift": with_hook,
}


def with_own_gate(experts):
    def gate(self, preactivations):
        return Qwen3MoeExperts._apply_gate(self, preactivations) * self.gain

    experts.gain = torch.nn.Parameter(torch.linspace(0, 2, WIDTH))
    experts._apply_gate = types.MethodType(gate, experts)


HARMLESS = {
    "pruned": lambda experts: prune.l1_unstructured(experts, "down_proj", 0.5),
    "own gate": with_own_gate,
    "statistic": lambda experts: experts.register_buffer("load", torch.zeros(EXPERTS), persistent=False),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", HARMLESS)
def test_what_we_would_not_drop_is_taken(name, is_compiled):
    ours, theirs = (make_experts("default", each, "cpu") for each in ("narrowgauge_bf16", "batched_mm"))
    for experts in (ours, theirs):
        HARMLESS[name](experts)
    torch.compiler.reset()
    ours, inputs = torch.compile(ours, backend="eager") if is_compiled else ours, make_inputs("cpu")
    assert_near(differentiate(ours, *inputs), differentiate(theirs, *inputs), TOLERANCES["narrowgauge_bf16"])


def with_own_forward(experts):
    experts.forward = types.MethodType(Qwen3MoeExperts.forward.__wrapped__, experts)


@pytest.mark.parametrize(
    ("change", "message"), [(HARMLESS["pruned"], "must be plain parameters"), (with_own_forward, "bypasses")]
)
def test_what_could_not_run_split_is_left_whole(change, message, mesh):
    change(experts := make_experts("default", "narrowgauge_bf16", "cpu"))
    with pytest.raises(ValueError, match=message):
        split_experts(experts, mesh)
    assert not any(isinstance(weight, DTensor) for weight in experts.parameters())


@pytest.mark.filterwarnings("error:cast_weights")
def test_reuse_warns_that_it_does_not_serve_split_experts(mesh):
    split_experts(experts := make_experts("default", "narrowgauge", "cpu"), mesh)
    with ng.moe.cast_weights("reuse"), pytest.raises(UserWarning, match="does not remember DTensors"):
        experts(*make_inputs("cpu"))


@pytest.mark.parametrize("name", ADDITIONS)
def test_what_we_do_not_know_is_refused(name, mesh):
    first, experts = (make_experts("default", "narrowgauge_bf16", "cpu") for _ in range(2))
    inputs = make_inputs("cpu")
    experts(*inputs)
    ADDITIONS[name](experts)
    message = f"does not know what .* does with {name}"
    with pytest.raises(ValueError, match=message):
        experts(*inputs)
    with pytest.raises(ValueError, match=message):
        split_experts(torch.nn.Sequential(first, experts), mesh)
    assert type(first.down_proj) is torch.nn.Parameter
    if name != "has_shift":
        assert_refused_when_compiled(experts, message)


def test_a_new_keyword_of_the_decorator_is_refused_unless_at_its_default(monkeypatch):
    def newer(experts_class=None, *, has_gate=True, weighs_outputs=True, has_residual=False): ...

    # A second copy of our module, imported beside a newer transformers.
    monkeypatch.setattr(interface, "use_experts_implementation", newer)
    functions = interface.ExpertsInterface
    monkeypatch.setattr(functions, "_global_mapping", dict(functions._global_mapping))
    spec = importlib.util.spec_from_file_location("second_copy", inspect.getfile(layers))
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    experts, inputs = make_experts("default", "narrowgauge_bf16", "cpu"), make_inputs("cpu")
    expected = experts(*inputs)
    experts.weighs_outputs, experts.has_residual = True, False
    assert torch.equal(experts(*inputs), expected)
    experts.weighs_outputs = False
    with pytest.raises(ValueError, match="does with weighs_outputs"):
        experts(*inputs)
    assert_refused_when_compiled(experts, "does with weighs_outputs")


def test_what_a_class_own_gate_uses_is_not_refused():
    class Learned(Qwen3MoeExperts):
        def _apply_gate(self, hidden):
            return self._apply_slope(hidden[:, :WIDTH]) * hidden[:, WIDTH:]

        def _apply_slope(self, gate):
            return gate * self.slope

    experts, inputs = make_experts("default", "narrowgauge_bf16", "cpu"), make_inputs("cpu")
    eager = make_experts("default", "eager", "cpu")
    experts.__class__ = Learned
    for each in (experts, eager):
        each.slope = torch.nn.Parameter(torch.linspace(1, 2, WIDTH))
    del eager.act_fn
    eager.act_fn = lambda gate: gate * eager.slope
    assert_near(differentiate(experts, *inputs), differentiate(eager, *inputs), 0.02)


def test_peft_adapters_of_the_weights_match_eager():
    def run(implementation):
        torch.manual_seed(0)
        targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        model = torch.nn.ModuleDict({"experts": make_experts("default", implementation, "cpu")})
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, init_lora_weights=False, **targets), model)
        return differentiate(model.requires_grad_().experts, *make_inputs("cpu"))

    assert_near(run("narrowgauge_bf16"), run("eager"), 0.02)


def test_a_capacity_of_zero_leaves_the_model_whole(mesh):
    experts = make_experts("default", "narrowgauge", "cpu")
    with pytest.raises(ValueError, match="capacity"):
        split_experts(experts, mesh, capacity=0)
    assert type(experts.down_proj) is torch.nn.Parameter


def test_splitting_needs_experts_that_the_mesh_divides(mesh):
    experts = make_experts("default", "narrowgauge", "cpu")
    experts.down_proj.data = experts.down_proj.data[:3]
    with pytest.raises(ValueError, match="5 ranks must divide the 3 experts"):
        split_experts(experts, mesh)
    with pytest.raises(ValueError, match="experts interface; Linear does not"):
        split_experts(torch.nn.Linear(2, 2), mesh)
    with pytest.raises(TypeError, match="must be a DeviceMesh; got ProcessGroup"):
        split_experts(experts, mesh.get_group())
