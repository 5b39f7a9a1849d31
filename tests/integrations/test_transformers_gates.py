"""Which gates are taken for an `Activation`, and that the verdict follows the module."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from narrowgauge.integrations.transformers import enable, gates
from narrowgauge.moe import Activation
from support.compare import assert_near
from support.problems import gaussian


def module_with(gate=None, **attributes):
    module = type("Experts", (nn.Module,), {"_apply_gate": gate} if gate else {})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def recognize(module, gated=True):
    return gates.recognize(module, gated=gated, width=64)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("name", "function", "alpha"),
    [
        *((name, name, 1) for name in ("silu", "gelu", "relu", "relu2")),
        *((f"gelu_{name}", "gelu_tanh", 1) for name in ("pytorch_tanh", "new", "fast", "accurate")),
        ("swish", "silu", 1),
        ("quick_gelu", "silu", 1.702),
        *((name, None, 1) for name in ("mish", "relu6", "leaky_relu", "gelu_10", "prelu", "hardswish")),
    ],
)
def test_the_activations_of_transformers(name, function, alpha, gated):
    want = function and Activation(function, gated=gated, alpha=alpha)
    assert recognize(module_with(act_fn=ACT2FN[name]), gated) == want


def swiglu(hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


NEAR_MISSES = {
    "a far clamp of the result": lambda self, h: swiglu(h).clamp(-65504, 65504),
    "a clamp of both sides of the gate": lambda self, h: swiglu(h.clamp(-7, 7)),
    "a clamp that gradients pass": lambda self, h: swiglu(h) + (Activation(limit=7)(h) - swiglu(h)).detach(),
    "a scaled gradient": lambda self, h: swiglu(h * 2 - h.detach()),
    "up first": lambda self, h: swiglu(h.roll(32, -1)),
    "a slight scale": lambda self, h: swiglu(h) * 1.0001,
    "one other column": lambda self, h: swiglu(h) * (torch.arange(32) != 31),
    "dropout": lambda self, h: F.dropout(swiglu(h), 0.1, self.training),
    "a parameter that is still one": lambda self, h: swiglu(h) * self.gain,
    "a tensor that is only looked for": lambda self, h: swiglu(h) * getattr(self, "gain", 1),
    "a name that is put together": lambda self, h: swiglu(h) * getattr(self, "".join(["ga", "in"])),
    "a closure": lambda self, h: self.closure(h),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken(name):
    box, state = [1], torch.get_rng_state()
    module = module_with(
        NEAR_MISSES[name], gain=nn.Parameter(torch.ones(())), closure=lambda h: swiglu(h) * box[0]
    )
    assert recognize(module) is None
    assert torch.equal(torch.get_rng_state(), state)
    assert recognize(module.eval()) == (Activation() if name == "dropout" else None)


def test_later_changes_are_noticed_and_repeats_are_not_probed():
    def gate(self, hidden):
        gate, up = hidden.chunk(2, -1)
        return self.act_fn(gate.clamp(max=self.limit)) * (
            up.clamp(-self.limit, self.limit) + self.config.shift
        )

    module = module_with(gate, limit=3, act_fn=nn.GELU(), config=transformers.PreTrainedConfig(shift=0.0))
    assert recognize(module) == Activation("gelu", limit=3)
    module.limit, module.act_fn.approximate, module.config.shift = 1e4, "tanh", 0.5
    assert recognize(module) == Activation("gelu_tanh", limit=1e4, up_offset=0.5)
    del module.act_fn
    module.act_fn = F.relu
    assert recognize(module) == Activation("relu", limit=1e4, up_offset=0.5)
    probes = gates._cached_match.cache_info().misses
    recognize(module)
    assert gates._cached_match.cache_info().misses == probes
    type(module)._apply_gate = lambda self, hidden: swiglu(hidden)
    assert recognize(module) == Activation()


def make_gpt_oss(device):
    torch.manual_seed(0)
    with torch.device(device):
        experts = GptOssExperts(
            transformers.GptOssConfig(num_local_experts=2, hidden_size=32, intermediate_size=16)
        )
    for weight in experts.parameters():
        nn.init.normal_(weight, std=0.3)
    x = gaussian(9, 32, device="cpu", dtype=torch.float32).to(device).requires_grad_()
    return experts, (x, torch.arange(9, device=device)[:, None] % 2, torch.ones(9, 1, device=device))


def test_the_probe_is_free_of_the_callers_modes():
    gates._cached_match.cache_clear()
    experts, _ = make_gpt_oss("meta")
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert enable(experts).layers[0].path == "fused"
    assert recognize(experts) == Activation(interleaved=True, limit=7, alpha=1.702, up_offset=1)


def test_a_first_call_under_checkpointing_saves_nothing_of_the_probe(device):
    gates._cached_match.cache_clear()
    experts, inputs = make_gpt_oss(device)
    experts.config._experts_implementation = "narrowgauge_bf16"
    outputs = checkpoint(experts, *inputs, use_reentrant=False), experts(*inputs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), inputs[0])[0] for out in outputs))


def test_a_compiled_layer_is_fused_follows_changes_and_serves_its_like(device):
    torch.compiler.reset()
    gates._cached_match.cache_clear()
    graphs = []
    run = torch.compile(
        lambda experts, inputs: experts(*inputs),
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    experts, inputs = make_gpt_oss(device)
    for limit in (7.0, 0.5, 0.25):
        experts.limit, experts.config._experts_implementation = limit, "eager"
        want = experts(*inputs)
        experts.config._experts_implementation = "narrowgauge_bf16"
        assert_near(run(experts, inputs), want, 0.01)
    other, _ = make_gpt_oss(device)
    enable(other, recipe="bf16")
    run(other, inputs)
    assert len(graphs) == 3
    assert not any("sigmoid" in graph.code for graph in graphs)
