"""Split experts on several ranks, against the same experts on one."""

import copy
import importlib
import importlib.util
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import narrowgauge as ng
from narrowgauge.integrations.fsdp import placement
from narrowgauge.runtime.compat import modules
from support.compare import assert_near
from support.problems import gaussian
from support.ranks import own_device, worlds

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 48, 4, 2
POOL = 4 if torch.cuda.is_available() else 6
FIELDS = {
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], WIDTH),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-6),
    "num_experts_per_tok": TOP_K,
    "hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "moe_latent_size": None,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 1.0,
}
CLASSES = {
    "gpt_oss": "GptOssExperts",
    "deepseek_v4": "DeepseekV4Experts",
    "nemotron_h": "NemotronHExperts",
    "qwen3_moe": "Qwen3MoeExperts",
    "llama4": "Llama4TextMoe",
    "ergo": "ErgoExperts",
    "muse_spark": "MuseSparkExperts",
}


def build(family):
    """Qwen3's get a gate and a norm with parameters, which transformers 5.17 has no example of."""
    import transformers

    config = transformers.PreTrainedConfig()
    vars(config).update(FIELDS)
    cls = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), CLASSES[family])
    module = cls(config)
    if family == "qwen3_moe":

        def norm(self, rows, ids):
            return rows / rows.norm(dim=1, keepdim=True) * self.gains[ids]

        module.__class__ = type("Learned", (cls,), {"_apply_post_expert_norm": norm})
        module.act_fn, module.gains = nn.PReLU(WIDTH), nn.Parameter(torch.empty(EXPERTS, HIDDEN))
        module.has_post_expert_norm = True
    for seed, weight in enumerate(module.parameters()):
        weight.data = gaussian(*weight.shape, device=own_device(), dtype=torch.float32, seed=seed) / 8
    return module


def run(module, family, x, ids, weights, grad):
    x = x.clone().requires_grad_()
    out = module(x)[0] if family == "llama4" else module(x, ids, weights)
    out.backward(grad)
    return out, x.grad


def draw_inputs(ranks):
    x, scores, grad = (
        gaussian(ranks, 11, size, device=own_device(), dtype=torch.float32, seed=100 + seed)
        for seed, size in enumerate([HIDDEN, EXPERTS, HIDDEN])
    )
    weights, ids = scores.sigmoid().topk(TOP_K)
    return x, ids, weights, grad


def compare_with_one_rank(group, family, compiled=False):
    from narrowgauge.integrations.transformers import enable, split_experts

    whole, rank, ranks = build(family), group.rank(), group.size()
    enable(whole, recipe="bf16")
    split = copy.deepcopy(whole)
    split_experts(split, DeviceMesh.from_group(group, own_device().type), capacity=ranks * 11 * TOP_K)
    assert list(split.state_dict()) == list(whole.state_dict())
    if compiled:
        split.compile(fullgraph=True, backend="aot_eager")
    inputs = draw_inputs(ranks)
    wanted = run(whole, family, *(each.flatten(0, 1) for each in inputs))
    for got, want in zip(run(split, family, *(each[rank] for each in inputs)), wanted, strict=True):
        assert_near(got, want.chunk(ranks)[rank], 0.01)
    own, theirs = (getattr(each, "experts", each) for each in (split, whole))
    for (name, got), want in zip(own.named_parameters(), theirs.parameters(), strict=True):
        is_stack = "_proj" in name
        assert got.placements == got.grad.placements == (Shard(0) if is_stack else Replicate(),)
        assert_near(got.grad.to_local(), want.grad.chunk(ranks)[rank] if is_stack else want.grad, 0.01)


@worlds(distributed=(2,))
@pytest.mark.parametrize("family", CLASSES)
def test_every_gradient_is_that_of_one_rank(family, world):
    if importlib.util.find_spec(f"transformers.models.{family}") is None:
        pytest.skip("needs a newer transformers")
    world.run(compare_with_one_rank, [()] * 2, family=family)


def compare_under_fsdp(group, family):
    """As the manual's example, where each pair of ranks splits the experts."""
    from narrowgauge.integrations.transformers import enable, split_experts

    whole, rank, ranks = build(family), group.rank(), group.size()
    enable(whole, recipe="bf16")
    split = copy.deepcopy(whole)
    grid = init_device_mesh(own_device().type, (ranks // 2, 2), mesh_dim_names=("dp", "ep"))
    split_experts(split, grid["ep"], capacity=2 * 11 * TOP_K)
    own, theirs = (getattr(each, "experts", each) for each in (split, whole))
    fully_shard(own, mesh=grid["dp"], shard_placement_fn=placement)
    own.set_gradient_divide_factor(1.0)
    own.set_force_sum_reduction_for_comms(True)
    inputs = draw_inputs(ranks)
    run(whole, family, *(each.flatten(0, 1) for each in inputs))
    run(split, family, *(each[rank] for each in inputs))
    assert_near(
        ng.optim.clip_grad_norm_(own.parameters(), 1e9),
        ng.optim.clip_grad_norm_(theirs.parameters(), 1e9),
        0.01,
    )
    for got, want in zip(own.parameters(), theirs.parameters(), strict=True):
        part = want.grad.chunk(2)[rank % 2] if got.placements[1] == Shard(0) else want.grad
        dim, local = got.placements[0].dim, got.grad.to_local()
        step = -(-part.shape[dim] // (ranks // 2))
        assert_near(local, part.narrow(dim, min(rank // 2 * step, part.shape[dim]), local.shape[dim]), 0.01)


@worlds(**{"kernels" if torch.cuda.is_available() else "distributed": (POOL,)})
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe", "llama4"])
def test_fsdp_shards_what_was_split(family, world):
    world.run(compare_under_fsdp, [()] * POOL, family=family)


def compare_without_the_private_name(group):
    from narrowgauge.integrations.transformers import layers

    with mock.patch.object(layers, "replacing_parameters", modules._shadowing):
        compare_with_one_rank(group, "qwen3_moe")


@worlds(distributed=(2,))
def test_a_torch_without_reparametrize_module_gives_the_same(world):
    world.run(compare_without_the_private_name, [()] * 2)


@worlds(kernels=(2,))
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_on_the_symmetric_transport(family, world):
    world.run(compare_with_one_rank, [()] * 2, family=family)
    assert any("dispatch" in name for name in world.launches)


@worlds(distributed=(2,))
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_split_experts_compile_as_one_graph(family, world):
    world.run(compare_with_one_rank, [()] * 2, family=family, compiled=True)
