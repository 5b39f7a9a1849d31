"""`MoE` on real batches: padding, replayed routing, and wrappers that recast its buffer."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import set_module_tensor_to_device
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

import narrowgauge as ng
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.paths import watching_paths
from support.problems import gaussian
from support.ranks import own_device, worlds
from support.synchronization import forbidding_synchronization

EVERYTHING = {"score": "sigmoid", "routed_scale": 2.5, "balance_bias": True, "shared_intermediate": 32}


def make(device, **options):
    torch.manual_seed(0)
    return ng.moe.MoE(48, 32, 6, 2, device=device, **options)


def tokens(device, *shape, seed=1):
    return gaussian(*shape, 48, device=device, dtype=torch.float32, seed=seed)


def step(layer, x, grad, **options):
    """The output, and the gradients of x and the weights."""
    x = x.detach().requires_grad_()
    out = layer(x, **options)
    return out, *torch.autograd.grad(out, [x, *layer.parameters()], grad)


@pytest.mark.parametrize("recipe", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_padding_takes_no_capacity_or_load_and_poisons_nothing(recipe, dtype, device):
    padded, alone = (make(device, recipe=recipe, expert_capacity=9, **EVERYTHING) for _ in range(2))
    is_real = torch.arange(20, device=device) >= torch.tensor([[12], [0], [20]], device=device)
    x, grad = (
        tokens(device, 3, 20, seed=seed).masked_fill(~is_real[..., None], torch.nan) for seed in (1, 2)
    )
    out, x_grad, *weight_grads = step(padded, x, grad, attention_mask=is_real.to(dtype))
    want, *want_grads = step(alone, x[is_real], grad[is_real])
    assert_near(out[is_real], want, 0.01)
    assert_all_near([x_grad[is_real], *weight_grads], want_grads, 0.01)
    assert not out[~is_real].any()
    assert not x_grad[~is_real].any()
    assert padded._load.tolist() == alone._load.tolist()
    assert padded._load.sum() == 2 * is_real.sum()
    assert (
        padded(x, attention_mask=is_real, return_dropped=True)[1] == (alone._load - 9).clamp(min=0).sum() > 0
    )


def test_padding_has_no_slot_in_the_shared_expert_either(device, monkeypatch):
    seen, experts = [], ng.moe.experts
    monkeypatch.setattr(
        "narrowgauge.moe.layer.experts",
        lambda *given, **options: seen.append(given[1]) or experts(*given, **options),
    )
    mask = torch.arange(10, device=device) % 2
    _, logits, ids = make(device, **EVERYTHING)(
        tokens(device, 10), attention_mask=mask, return_router_logits=True, return_expert_ids=True
    )
    assert [(each == -1).all(1).tolist() for each in (*seen, ids)] == [[True, False] * 5] * 3
    assert not logits[::2].any()


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["softmax", "sigmoid"])
def test_replaying_a_layers_own_ids_changes_no_bits(options, device):
    layer, x, grad = make(device, **options), tokens(device, 2, 9), tokens(device, 2, 9, seed=2)
    _, ids = layer(x, return_expert_ids=True)
    assert (ids.shape, ids.dtype) == ((2, 9, 2), torch.int64)
    assert_all_same(step(layer, x, grad, expert_ids=ids.int()), step(layer, x, grad))


def test_replayed_ids_are_weighted_by_the_present_router(device):
    layer, x, grad = make(device, recipe="bf16"), tokens(device, 30), tokens(device, 30, seed=2)
    _, ids = layer(x, return_expert_ids=True)
    ids[0], ids[1, 0], ids[2, 1] = -1, -1, 6
    torch.nn.init.normal_(layer.router, std=0.2)

    def by_hand(x):
        scores = torch.nn.functional.pad((x @ layer.router.T).softmax(1), (0, 1))
        weights = scores.gather(1, ids % 7)
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-9)
        return ng.moe.experts(x, ids, weights, layer.gate_up, layer.down, recipe="bf16")

    by_hand.parameters = layer.parameters
    assert_all_near(step(layer, x, grad, expert_ids=ids), step(by_hand, x, grad), 0.005)
    assert torch.equal(layer(x, expert_ids=ids, return_expert_ids=True)[1], ids)
    assert not torch.equal(layer(x, return_expert_ids=True)[1][3:], ids[3:])


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_logits_are_computed_in_float32(autocast, device):
    dtype = torch.float32 if autocast else torch.bfloat16
    layer, x = make(device, router_dtype=torch.float32, dtype=dtype), tokens(device, 30).to(dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out, logits = layer(x, return_router_logits=True)
    assert (out.dtype, logits.dtype) == (torch.bfloat16, torch.float32)
    assert_near(logits, x.double() @ layer.router.double().T, 1e-6)


def tanh_glu(preactivations):
    gate, up = preactivations.chunk(2, -1)
    return gate.tanh() * up


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(
    "activation",
    [
        "gelu",
        ng.moe.Activation("relu2", gated=False),
        ng.moe.Activation(interleaved=True, limit=0.5),
        tanh_glu,
    ],
)
def test_the_activation_is_that_of_the_routed_and_the_shared_experts(activation, lora_rank, device):
    options = {"activation": activation, "shared_intermediate": 16, "lora_rank": lora_rank}
    layer, x = make(device, recipe="bf16", **options), tokens(device, 30)
    act = ng.moe.Activation(activation) if isinstance(activation, str) else activation
    weights, ids = (x @ layer.router.T).softmax(1).topk(2)
    hidden = act(torch.einsum("th,tknh->tkn", x, layer.gate_up[ids]))
    want = torch.einsum("tki,tkhi,tk->th", hidden, layer.down[ids], weights / weights.sum(1, keepdim=True))
    want += act(x @ layer.shared_gate_up[0].T) @ layer.shared_down[0].T
    with watching_paths() as paths:
        assert_near(copy.deepcopy(layer)(x), want, 0.015)
    own = "unfused" if activation is tanh_glu else "fused"
    assert paths == [own, own]
    assert hasattr(layer, "gate_lora_a") == (lora_rank > 0 and getattr(act, "gated", True))


def test_an_activation_that_is_a_module_is_copied_with_the_layer():
    layer, x = make("cpu", activation=torch.nn.Sequential(torch.nn.PReLU(), torch.nn.GLU())), tokens("cpu", 5)
    assert "activation.0.weight" in layer.state_dict()
    assert_same_bits(copy.deepcopy(layer)(x), layer(x))
    with pytest.raises(ValueError, match="with a group, the activation must have no parameters"):
        make("cpu", activation=layer.activation, group=object())


def test_an_unknown_activation_is_refused_when_the_layer_is_made():
    with pytest.raises(ValueError, match=r"must be one of 'silu', .*; got 'tanh'"):
        make("cpu", activation="tanh")
    with pytest.raises(TypeError, match="a name or callable; got int"):
        make("cpu", activation=3)


def test_exact_reaches_the_routed_and_the_shared_experts(device, monkeypatch):
    seen, experts = [], ng.moe.experts
    monkeypatch.setattr(
        "narrowgauge.moe.layer.experts",
        lambda *given, **options: seen.append(options["exact"]) or experts(*given, **options),
    )
    for exact in (True, False):
        make(device, recipe="mxfp8", exact=exact, shared_intermediate=32)(tokens(device, 5))
    assert seen == [True, True, False, False]


@pytest.mark.parametrize("replay", [False, True])
def test_all_of_it_compiles_as_one_graph(replay, device):
    compiled, eager = (make(device, router_dtype=torch.float32, **EVERYTHING) for _ in range(2))
    compiled.compile(fullgraph=True, backend="aot_eager")
    x, options = tokens(device, 2, 9), {"attention_mask": torch.arange(18, device=device).view(2, 9) % 3}
    options["expert_ids"] = torch.arange(36, device=device).view(2, 9, 2) % 7 - 1 if replay else None
    results = []
    for layer in (compiled, eager):
        recast_in_place(layer)
        with torch.autocast(device.type, torch.bfloat16):
            out, logits, ids = layer(x, **options, return_router_logits=True, return_expert_ids=True)
        assert out._base is logits._base is ids._base is None
        results.append([out, logits, ids, layer._load, *torch.autograd.grad(out.sum(), layer.parameters())])
    assert_all_near(*results, 0.01)


@pytest.mark.gpu
def test_padding_and_replay_do_not_wait_for_the_gpu(device):
    layer, x = make(device, router_dtype=torch.float32, **EVERYTHING), tokens(device, 300)
    mask = torch.arange(300, device=device) % 3
    want = step(layer, x, x, attention_mask=mask)
    with forbidding_synchronization():
        _, ids = layer(x, attention_mask=mask, return_expert_ids=True)
        got = step(layer, x, x, attention_mask=mask, expert_ids=ids)
    assert_all_same(got, want)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"attention_mask": torch.ones(3, 2)},
            ValueError,
            r"shape \(2, 3\), a value for each .*; got \(3, 2\)",
        ),
        ({"attention_mask": torch.zeros(2, 3)}, TypeError, "must be bool or integer, with 0 for padding"),
        ({"attention_mask": [1, 1]}, TypeError, "attention_mask must be a tensor; got list"),
        ({"attention_mask": torch.ones(2, 3, device="meta")}, ValueError, "attention_mask must be on cpu"),
        (
            {"expert_ids": torch.ones(6, 2).long()},
            ValueError,
            r"shape \(2, 3, 2\), top_k ids .*; got \(6, 2\)",
        ),
        ({"expert_ids": torch.ones(2, 3, 2)}, TypeError, "int32 or torch.int64; got torch.float32"),
        ({"expert_ids": torch.arange(12).view(2, 3, 2)}, ValueError, "from 0 to 5, or -1 or 6 .*; got 7"),
    ],
)
def test_bad_input_says_the_layout_and_counts_nothing(options, error, message):
    layer = make("cpu", **EVERYTHING)
    with pytest.raises(error, match=message):
        layer(tokens("cpu", 2, 3), **options)
    assert not layer._load.any()


def test_the_router_is_never_narrowed_on_request():
    with pytest.raises(
        TypeError, match=r"router_dtype, unless None, must be torch\.float32; got torch\.bfloat16"
    ):
        make("cpu", router_dtype=torch.bfloat16)


def test_a_layer_pickled_without_the_newer_options_still_runs():
    layer, x = make("cpu", **EVERYTHING), tokens("cpu", 5)
    old = copy.deepcopy(layer)
    for name in ("activation", "exact", "router_dtype", "_float32_bias"):
        delattr(old, name)
    old = pickle.loads(pickle.dumps(old))
    assert_same_bits(old(x), layer(x))
    old.update_expert_bias()
    assert old.expert_bias.any()


# Wrappers that recast buffers


def recast_in_place(layer):
    """As the mixed precision of FSDP1 and of DDP."""
    layer.expert_bias.data = layer.expert_bias.bfloat16()
    return layer


def recast_and_back(layer):
    recast_in_place(layer).expert_bias.data = layer.expert_bias.float()
    layer.state_dict()
    return layer


def with_accelerate(layer):
    bias = layer.expert_bias
    set_module_tensor_to_device(layer, "expert_bias", bias.device, bias.clone(), dtype=torch.float16)
    return layer


def lopsided(device):
    """In 16 bits the biases are all equal, and a step changes none."""
    layer = make(device, recipe="bf16", **EVERYTHING)
    layer.expert_bias.copy_(64 + torch.arange(6) / 256)
    torch.nn.init.zeros_(layer.router)
    return layer


def check_bias_survives(layer, wrapped, device):
    want = layer_bias = 64 + torch.arange(6, device=device) / 256
    for _ in range(2):
        out, ids = wrapped(tokens(device, 301), return_expert_ids=True)
        out.sum().backward()
        assert layer._load.tolist() == [0, 0, 0, 0, 301, 301]
        assert (ids >= 4).all()
        layer.update_expert_bias(2**-12)
        want = want + torch.where(layer_bias < layer_bias[4], 2**-12, -(2**-12))
        assert_same_bits(wrapped.state_dict()["expert_bias"], want)


@pytest.mark.parametrize(
    "wrap",
    [recast_in_place, recast_and_back, with_accelerate, lambda layer: recast_in_place(layer).half().float()],
)
def test_recasting_the_buffer_does_not_round_the_bias(wrap, device):
    layer = copy.deepcopy(lopsided(device))
    check_bias_survives(layer, wrap(layer), device)


def test_what_is_written_to_a_recast_buffer_is_kept(device):
    layer = recast_in_place(lopsided(device))
    layer.expert_bias[0] = 3
    assert layer.state_dict()["expert_bias"][:2].tolist() == [3, 64 + 1 / 256]
    recast_in_place(layer).load_state_dict(lopsided(device).state_dict())
    assert_same_bits(layer.expert_bias, lopsided(device).expert_bias)


@pytest.mark.filterwarnings("ignore:.*(NO_SHARD|full_state_dict)")
def test_the_mixed_precision_of_fsdp1_does_not_round_the_bias(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer, policy = lopsided(device), MixedPrecision(buffer_dtype=torch.bfloat16)
        wrapped = FullyShardedDataParallel(
            layer, mixed_precision=policy, device_id=device, use_orig_params=True
        )
        check_bias_survives(layer, wrapped, device)
    finally:
        dist.destroy_process_group()


def count_under_ddp(group):
    layer = make(own_device(), recipe="bf16", balance_bias=True)
    wrapped = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    for _ in range(2):
        wrapped(tokens(own_device(), 5 + group.rank())).sum().backward()
    total = layer._load.sum().item()
    layer.update_expert_bias(group=group)
    return total, layer.expert_bias


@worlds(distributed=(2,))
def test_ddp_leaves_each_rank_its_own_counts(world):
    totals, biases = zip(*world.run(count_under_ddp, [()] * 2), strict=True)
    assert totals == (20, 24)
    assert biases[0].any()
    assert_same_bits(*biases)


def test_an_activations_parameters_follow_the_layers_dtype(device):
    activation = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.GLU())
    layer = ng.moe.MoE(16, 8, 2, 1, activation=activation, device=device, dtype=torch.bfloat16)
    layer(torch.ones(3, 16, device=device, dtype=torch.bfloat16)).sum().backward()
    assert activation[0].weight.grad.dtype == torch.bfloat16


def test_exact_must_be_a_bool():
    with pytest.raises(TypeError, match="exact must be True or False; got 'False'"):
        ng.moe.MoE(16, 8, 2, 1, exact="False")
