import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import narrowgauge as ng
from support.compare import assert_all_near, assert_all_same, assert_near
from support.problems import gaussian

EVERYTHING = {"score": "sigmoid", "routed_scale": 2.5, "balance_bias": True, "shared_intermediate": 32}


def make(device, **options):
    torch.manual_seed(0)
    return ng.moe.MoE(48, 32, 6, 2, device=device, **options)


def step(module, x, weights):
    x = x.detach().requires_grad_()
    out = module(x)
    return out, *torch.autograd.grad(out, [x, *weights], gaussian(*x.shape, device=x.device, dtype=out.dtype))


@pytest.mark.parametrize("renormalize", [False, True])
def test_softmax_routing_is_qwens(renormalize, device):
    ours = make(device, recipe="bf16", renormalize=renormalize)
    sizes = {"hidden_size": 48, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2}
    theirs = Qwen3MoeSparseMoeBlock(transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=renormalize))
    weights = theirs.gate.weight, theirs.experts.gate_up_proj, theirs.experts.down_proj = list(
        ours.parameters()
    )
    x = gaussian(3, 20, 48, device=device, dtype=torch.float32, seed=1)
    assert_all_near(step(ours, x, weights), step(theirs, x, weights), 0.01)


def test_sigmoid_routing_with_a_bias_and_a_shared_expert_is_deepseeks(device):
    ours = make(device, recipe="bf16", **EVERYTHING)
    ours.expert_bias.normal_(std=0.2)
    sizes = {"hidden_size": 48, "moe_intermediate_size": 32, "n_routed_experts": 6, "num_experts_per_tok": 2}
    theirs = DeepseekV3MoE(transformers.DeepseekV3Config(**sizes, n_group=1, topk_group=1)).to(device)
    theirs.gate.weight, theirs.gate.e_score_correction_bias = ours.router, ours.expert_bias
    theirs.experts.gate_up_proj, theirs.experts.down_proj = ours.gate_up, ours.down
    del theirs.shared_experts
    gate, up = ours.shared_gate_up[0].chunk(2)
    theirs.shared_experts = lambda x: F.silu(x @ gate.T) * (x @ up.T) @ ours.shared_down[0].T
    x, weights = gaussian(3, 20, 48, device=device, dtype=torch.float32, seed=1), list(ours.parameters())
    assert_all_near(step(ours, x, weights), step(theirs, x, weights), 0.01)


@pytest.mark.parametrize("shape", [(48,), (0, 48), (2, 0, 48), (2, 3, 4, 48)])
def test_any_leading_dimensions(shape, device):
    layer, x = make(device, **EVERYTHING), gaussian(*shape, device=device, dtype=torch.float32)
    out, logits = layer(x, return_router_logits=True)
    assert out.shape == shape
    assert_near(logits, x @ layer.router.T, 1e-3)


def test_the_bias_evens_out_a_lopsided_router(device):
    layer = make(device, recipe="bf16", score="sigmoid", balance_bias=True)
    x = gaussian(300, 48, device=device, dtype=torch.float32) + 3 * layer.router.detach()[0]

    def busiest():
        logits = layer(x, return_router_logits=True)[1]
        return (logits.sigmoid() + layer.expert_bias).topk(2).indices.flatten().bincount().max()

    assert busiest() > 200
    for _ in range(40):
        layer.update_expert_bias(0.01)
        most = busiest()
    assert most < 125


def test_a_single_choice_still_trains_the_router(device):
    layer = ng.moe.MoE(48, 32, 6, 1, device=device)
    assert step(layer, gaussian(30, 48, device=device, dtype=torch.float32), [layer.router])[2].norm() > 0.1


def test_the_counts_follow_weights_that_were_moved_one_by_one(device):
    layer = make("meta", balance_bias=True)
    for name, tensor in make(device, balance_bias=True).state_dict(keep_vars=True).items():
        setattr(layer, name, tensor)
    layer(gaussian(31, 48, device=device, dtype=torch.float32))
    layer.update_expert_bias()
    assert layer.expert_bias.any()
    layer(gaussian(31, 48, device=device, dtype=torch.float32))
    layer.reset_parameters()
    layer.update_expert_bias()
    assert not layer.expert_bias.any()


def test_tokens_do_not_count_in_evaluation(device):
    layer = make(device, balance_bias=True).eval()
    layer(gaussian(30, 48, device=device, dtype=torch.float32))
    layer.update_expert_bias()
    assert not layer.expert_bias.any()


def test_counts_are_summed_over_the_ranks(monkeypatch):
    layer = make("cpu", balance_bias=True)
    layer(torch.ones(1, 48))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "all_reduce", lambda load, group: load[group].add_(100))
    layer.update_expert_bias(0.5, group=4)
    assert layer.expert_bias.tolist() == [0.5, 0.5, 0.5, 0.5, -0.5, 0.5]


def test_the_bias_keeps_its_precision_and_is_saved(device):
    layer = make("cpu", **EVERYTHING)
    layer.expert_bias.fill_(1.001)
    layer.to(device, torch.bfloat16)
    assert (layer.expert_bias == 1.001).all()
    other = make("meta", dtype=torch.bfloat16, **EVERYTHING).to_empty(device=device)
    other.load_state_dict(layer.state_dict())
    assigned = make("meta", **EVERYTHING)
    assigned.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    assert list(layer.state_dict()) == [
        "router",
        "gate_up",
        "down",
        "shared_gate_up",
        "shared_down",
        "expert_bias",
    ]
    results = []
    for module in (layer, other, assigned):
        out = module(gaussian(30, 48, device=device))
        module.update_expert_bias()
        results.append([out, module.expert_bias])
    assert (layer.expert_bias != 1.001).any()
    assert_all_same(results[1] + results[2], results[0] * 2)
    assigned.load_state_dict({name: t.bfloat16() for name, t in layer.state_dict().items()}, assign=True)
    assert assigned.expert_bias.dtype == torch.float32


def test_it_compiles_as_one_graph_under_autocast(device):
    layers = [make(device, **EVERYTHING) for _ in range(2)]
    layers[0].compile(fullgraph=True, backend="aot_eager")
    x = gaussian(30, 48, device=device, dtype=torch.float32)
    results = [step(torch.autocast(device.type, torch.bfloat16)(m), x, m.parameters()) for m in layers]
    assert_all_near(*results, 0.01)
    for layer in layers:
        layer.update_expert_bias()
    assert layers[0].expert_bias.any()
    assert torch.equal(layers[0].expert_bias, layers[1].expert_bias)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_tokens(device):
    layer, x = make(device, dtype=torch.bfloat16, **EVERYTHING), gaussian(300, 48, device=device)
    grad, graph = gaussian(300, 48, device=device, seed=2), torch.cuda.CUDAGraph()

    def run():
        out = layer(x)
        return out.detach(), *torch.autograd.grad(out, list(layer.parameters()), grad)

    run()
    with torch.cuda.graph(graph):
        results = run()
    x.copy_(gaussian(300, 48, device=device, seed=1))
    graph.replay()
    assert_all_same(results, run())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ng.moe.MoE(8, 8, 2, 3), ValueError, "top_k must be from 1 to the 2 experts; got 3"),
        (lambda: ng.moe.MoE(8, 8, 2, True), ValueError, "top_k must be from 1 to the 2 experts; got True"),
        (lambda: ng.moe.MoE(8, 8.0, 2, 1), TypeError, "intermediate must be an integer; got float"),
        (lambda: make("cpu", routed_scale=None), TypeError, "routed_scale must be a number"),
        (
            lambda: make("cpu", balance_bias=True).update_expert_bias(torch.nan),
            ValueError,
            "rate must be finite",
        ),
        (lambda: make("cpu", score="tanh"), ValueError, "'softmax', 'sigmoid'; got 'tanh'"),
        (lambda: make("cpu", recipe="int8"), ValueError, "recipe must be one of"),
        (lambda: make("cpu")(torch.ones(48, 2)), ValueError, r"shape \(..., H=48\); got \(48, 2\)"),
        (lambda: make("cpu")(torch.ones(48).half()), TypeError, "must be torch.float32; got torch.float16"),
        (lambda: make("cpu").update_expert_bias(), RuntimeError, "needs a layer made with balance_bias=True"),
    ],
)
def test_bad_input_says_what_was_needed_and_what_came(call, error, message):
    with pytest.raises(error, match=message):
        call()
