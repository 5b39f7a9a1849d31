"""Every experts class of the installed transformers, beside its own eager forward."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

from narrowgauge.integrations.transformers import enable
from support.paths import watching_paths

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 24, 64, 48, 4, 2
# Between two points of the grid. Exactly at a limit, the gradient of `clamp` depends on the release of torch.
LIMIT = 2.125


def discover():
    """From the source, as importing every model would take minutes."""
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        if "@use_experts_implementation" in source:
            for name in re.findall(r"^@use_experts_implementation\b.*?^class (\w+)", source, re.M | re.S):
                yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


CLASSES = list(discover())
# All that the classes read of their configs. One that needs more fails to build: add its field here.
FIELDS = {
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-6),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "moe_latent_size": None,
    "swiglu_alpha": 1.702,
    **dict.fromkeys(["swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap"], LIMIT),
    "swiglu_limits": [LIMIT],
    "limit_after_act": True,
}


# All others are fused.
UNFUSED = {
    **dict.fromkeys(["ErgoExperts", "MuseSparkExperts"], "output has a norm"),
    # They clamp after the SiLU, in the layers that have a limit.
    **dict.fromkeys(["BailingHybridExperts", "Step3p7Experts"], "no ng.moe.Activation"),
    # They cap with tanh.
    **dict.fromkeys(["Inkling2Experts", "Inkling2LoopExperts"], "no ng.moe.Activation"),
}
SPECIAL_BUT_FUSED = [
    "GptOss",
    "DeepseekV4",
    "Glm5NextText",
    "MiniMaxM3VL",
    "Gemma4Text",
    "NemotronH",
    "OpenAIPrivacyFilter",
]


def build(cls):
    config = transformers.PreTrainedConfig()
    vars(config).update(FIELDS)
    experts = cls(config, **({"layer_idx": 0} if "layer_idx" in inspect.signature(cls).parameters else {}))
    if hasattr(experts, "limit"):
        experts.limit = LIMIT  # Some classes fix it.
    return experts


def grid(*shape, steps, generator):
    """Multiples of 1/2, so few that the first projection is exact in bfloat16, and no clamp flips."""
    return torch.randint(-steps, steps + 1, shape, generator=generator) / 2


def differentiate(experts, implementation, x, ids, weights, incoming):
    experts.config._experts_implementation = implementation
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    output = experts(leaves["x"], ids, leaves["weights"])
    leaves |= dict(experts.named_parameters())
    gradients = torch.autograd.grad(output, list(leaves.values()), incoming)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def test_the_families_are_found():
    assert len(CLASSES) >= 55
    fused = {each.id for each in CLASSES} - UNFUSED.keys()
    assert {f"{family}Experts" for family in ["Qwen3Moe", *SPECIAL_BUT_FUSED]} <= fused


@pytest.mark.parametrize(
    ("module", "name"), [each for each in CLASSES if each.id.removesuffix("Experts") in SPECIAL_BUT_FUSED]
)
def test_the_compiler_reaches_the_same_verdict_with_dynamic_sizes(module, name):
    experts = build(getattr(importlib.import_module(module), name))
    generator, graphs = torch.Generator().manual_seed(0), []
    for weight in experts.parameters():
        weight.data = grid(*weight.shape, steps=1, generator=generator)
    enable(experts, recipe="bf16")
    torch.compiler.reset()
    compiled = torch.compile(
        experts, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(TOP_K).indices
    inputs = grid(TOKENS, HIDDEN, steps=2, generator=generator), ids, torch.ones(TOKENS, TOP_K)
    assert torch.equal(compiled(*inputs), experts(*inputs))
    # Only the unfused path has operations on the pre-activations.
    assert "masked_fill" not in graphs[0].code


@pytest.mark.parametrize(("module", "name"), CLASSES)
def test_output_and_gradients_match_eager(module, name, device):
    experts = build(getattr(importlib.import_module(module), name))
    generator = torch.Generator().manual_seed(0)
    for weight in experts.parameters():
        weight.data = grid(*weight.shape, steps=1, generator=generator)
    # Gate and up then have a standard deviation of 2.3, so a third of them pass the limit.
    x = grid(TOKENS, HIDDEN, steps=2, generator=generator)
    ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(TOP_K).indices
    weights = torch.rand(TOKENS, TOP_K, generator=generator)
    incoming = torch.randn(TOKENS, HIDDEN, generator=generator)
    inputs = [each.to(device) for each in (x, ids, weights, incoming)]
    expected = differentiate(experts.to(device), "eager", *inputs)
    (report,) = enable(experts).layers
    with watching_paths() as paths:
        actual = differentiate(experts, "narrowgauge_bf16", *inputs)
    assert paths == [report.path] == ["unfused" if name in UNFUSED else "fused"]
    assert UNFUSED.get(name, "") in report.reason
    assert not torch.equal(actual["output"], expected["output"])
    for key, want in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (want.shape, want.dtype), key
        error = (actual[key] - want).norm() / want.norm()
        assert error < 0.01, f"{key} is off by {error:.4f}"
