"""Our experts beside the stock ones in Megatron Core, on ranks of their own: it keeps its groups in globals.

Only the ranks import Megatron, so the functions that run there do.
"""

import dataclasses
import functools
import importlib.util
import runpy
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from narrowgauge.integrations.megatron import with_experts
from support.compare import assert_near, assert_same_bits, limit_near_two
from support.manual import ROOT
from support.ranks import Processes

HAS_GPU = torch.cuda.is_available()
pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
    pytest.mark.xdist_group("megatron"),
    pytest.mark.nccl if HAS_GPU else pytest.mark.long,
]

# The manual's bounds from float64. In bf16 the stock experts are as far from it as ours.
TOLERANCES = {"bf16": 0.02, "fp8": 0.09}
EP2, EP4 = {"expert_model_parallel_size": 2}, {"expert_model_parallel_size": 4}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
OVERLAPPED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}


@pytest.fixture(scope="module")
def on_ranks():
    backend, kind = ("cpu:gloo,cuda:nccl", "kernels") if HAS_GPU else ("gloo", "distributed")
    with Processes(2, backend) as two, Processes(4, backend) as four:

        def run(size, function, *arguments, **options):
            return {2: two, 4: four}[size].world(size, kind).run(function, [arguments] * size, **options)

        yield run


def assert_all_named_near(got, want, tolerance):
    assert list(got) == list(want)
    for name in want:
        assert_near(got[name], want[name], tolerance)


# Training


def first_gradients(group, recipe, settings, favoured=0, **options):
    """Of two micro-batches, after their reduction. Also the recipe and rows of each of our calls."""
    from support import megatron_ranks as megatron

    results = []
    for each in ("stock", recipe):
        run = megatron.Run(megatron.configured(**settings), each, overlap_grad_reduce=True, **options)
        for name, bias in run.model.named_buffers():
            if name.endswith("expert_bias"):
                bias[:favoured] = 9
        with megatron.watching() as watched:
            run.backward(micro_batches=2)
        results.append(run.gradients())
    return *results, [(call.kwargs["recipe"], len(call.args[0])) for call in watched.call_args_list]


CASES = {
    "alltoall": (2, "bf16", EP2),
    "alltoall in fp8": (2, "fp8", EP2),
    "allgather": (2, "bf16", EP2 | ALLGATHER),
    "flex": (2, "bf16", EP2 | {"moe_token_dispatcher_type": "flex"}),
    "padded": (
        2,
        "bf16",
        EP2 | {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True},
    ),
    "shared expert": (2, "bf16", EP2 | {"moe_shared_expert_intermediate_size": 32}),
    "one expert a rank": (4, "bf16", EP4),
    "one expert a rank in fp8": (4, "fp8", EP4),
    # With alltoall, it would gather parts of unequal sizes, which gloo cannot.
    "expert tensor parallel": (4, "bf16", EP2 | ALLGATHER | {"expert_tensor_parallel_size": 2}),
    "expert data parallel": (4, "bf16", EP2 | {"add_bias_linear": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_first_gradients_are_the_stock_experts(case, on_ranks):
    size, recipe, settings = CASES[case]
    for stock, ours, calls in on_ranks(size, first_gradients, recipe, settings):
        assert [used for used, _ in calls] == [recipe] * 2
        assert all(each.any() for name, each in ours.items() if "experts" in name)
        assert_all_named_near(ours, stock, TOLERANCES[recipe])


def test_the_grouped_experts_train_too(on_ranks):
    for stock, ours, calls in on_ranks(
        2, first_gradients, "bf16", EP2 | {"add_bias_linear": True}, grouped=True
    ):
        assert len(calls) == 2
        assert sum(name.endswith(("fc1.weight1", "fc2.bias1")) for name in ours) == 2
        assert_all_named_near(ours, stock, TOLERANCES["bf16"])


def test_a_recomputed_layer_has_the_same_gradients(on_ranks):
    settings = EP2 | {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
    for stock, ours, calls in on_ranks(2, first_gradients, "fp8", settings):
        assert len(calls) == 4
        assert_all_named_near(ours, stock, TOLERANCES["fp8"])


@pytest.mark.parametrize("dispatcher", ["allgather", "alltoall", "flex"])
def test_a_rank_whose_experts_get_no_tokens_has_zero_gradients(dispatcher, on_ranks):
    routing = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    settings = EP2 | routing | {"moe_token_dispatcher_type": dispatcher}
    busy, idle = on_ranks(2, first_gradients, "fp8", settings, favoured=2)
    assert [[rows for _, rows in calls] for _, _, calls in (busy, idle)] == [[256, 256], [0, 0]]
    assert [bool(each.any()) for name, each in idle[1].items() if "experts" in name] == [False] * 4
    for stock, ours, _ in (busy, idle):
        assert_all_named_near(ours, stock, TOLERANCES["fp8"])


def test_a_pipeline_stage_may_have_only_dense_layers(on_ranks):
    settings = EP2 | {"pipeline_model_parallel_size": 2, "num_layers": 2, "moe_layer_freq": [0, 1]}
    ranks = on_ranks(4, first_gradients, "bf16", settings)
    assert [len(calls) for _, _, calls in ranks] == [0, 0, 2, 2]
    for stock, ours, _ in ranks:
        assert_all_named_near(ours, stock, TOLERANCES["bf16"])


def thirty_steps(group, recipe):
    from support import megatron_ranks as megatron

    run = megatron.Run(megatron.configured(**EP2), recipe, **OVERLAPPED)
    start, losses = run.weights(), [run.step() for _ in range(30)]
    # The last step's weights are gathered in the next forward pass.
    run.backward()
    return losses, {name: each - start[name] for name, each in run.weights().items()}


def test_thirty_steps_follow_the_stock_loss_on_four_ranks(on_ranks):
    """With the distributed optimizer, whose all-gathers wait for the experts to ask for their weights."""
    stock, ours = (on_ranks(4, thirty_steps, recipe) for recipe in ("stock", "fp8"))
    want, got = (torch.tensor([losses for losses, _ in ranks]).mean(0) for ranks in (stock, ours))
    assert got.tolist() == pytest.approx(want.tolist(), rel=0.01)
    assert got[-1] < got[0] - 1
    for (_, changes), (_, wanted), (_, replica) in zip(ours, stock, ours[2:] + ours[:2], strict=True):
        assert_all_named_near(changes, wanted, 0.2)
        assert_all_named_near(changes, replica, 0)


# Checkpoints


def resumed(group, folder, sharding, runs):
    """Each run starts from the checkpoint of the last. Its weights then, on saving, and a step on."""
    from support import megatron_ranks as megatron

    results = []
    for number, (recipe, settings) in enumerate(runs):
        run = megatron.Run(
            megatron.configured(**settings), recipe, seed=number, use_distributed_optimizer=True
        )
        if number:
            # With torch's Adam, Megatron loads only into an optimizer that has a state.
            run.step()
            run.load(f"{folder}/{number - 1}", sharding)
        weights = [run.weights()]
        run.step()
        weights.append(run.weights())
        if number < len(runs) - 1:
            run.save(f"{folder}/{number}", sharding)
            run.step()
        results.append([*weights, run.weights()])
    return results


@pytest.mark.parametrize(
    ("size", "sharding", "stock"), [(2, "dp_reshardable", EP2), (4, "fully_reshardable", EP4)], ids=str
)
def test_a_checkpoint_moves_both_ways_with_its_optimizer(size, sharding, stock, on_ranks, tmp_path):
    for number in "01":
        (tmp_path / number).mkdir()
    ranks = on_ranks(
        size, resumed, str(tmp_path), sharding, [("stock", stock), ("bf16", EP2), ("stock", stock)]
    )

    def whole(run, moment):
        weights = {name: each for rank in ranks for name, each in rank[run][moment].items()}
        assert len(weights) == 4 * 2
        return torch.cat([weights[name].flatten() for name in sorted(weights)])

    for source in (0, 1):
        saved = whole(source, 1)
        assert_same_bits(whole(source + 1, 0), saved)
        # Only the same moments and master weights take the same step.
        assert_near(whole(source + 1, 1) - saved, whole(source, 2) - saved, 0.1)


# The example


def run_example(group, *arguments):
    from support import megatron_ranks as megatron

    megatron.forget_groups()
    # The other tests supply this name, but the example must run without them.
    vars(sys.modules["megatron.core.transformer.moe.moe_utils"]).pop("te_general_gemm", None)
    script = runpy.run_path(str(ROOT / "examples" / "pretrain_megatron.py"))
    sizes = "--experts 4 --layers 1 --hidden 64 --length 32 --batch-size 2"
    options = script["parse"](
        [str(ROOT / "examples" / "devils_dictionary.jsonl"), *sizes.split(), *arguments]
    )
    with megatron.watching() as watched:
        return script["train"](options), watched.call_count


def test_the_example_follows_the_stock_loss_on_two_ranks_and_saves_for_it(on_ranks, tmp_path):
    def run(*arguments):
        return on_ranks(2, run_example, *arguments)[0]

    common, folder = ["--expert-parallel", "2", "--steps", "30"], str(tmp_path / "weights")
    (want, none), (got, calls) = run(*common, "--recipe", "stock"), run(*common, "--save", folder)
    assert (none, calls) == (0, 60)
    assert got == pytest.approx(want, rel=0.01)
    assert got[-1] < got[0] - 1
    ((loaded,), _) = run("--recipe", "stock", "--steps", "1", "--load", folder)
    assert loaded < got[0] - 1


# Settings


def on_the_same_rows(group, function, settings, grouped):
    from megatron.core import activations
    from megatron.core.fusions import fused_bias_geglu

    from support import megatron_ranks as megatron

    function = next(
        getattr(each, function) for each in (F, fused_bias_geglu, activations) if hasattr(each, function)
    )
    results = []
    for recipe in ("stock", "bf16"):
        config = megatron.configured(
            num_moe_experts=8, activation_func=function, init_method_std=0.2, **settings
        )
        experts = megatron.build_layer(config, recipe, grouped).experts
        owners = {module for module in experts.modules() if list(module.parameters(recurse=False))}
        for module in owners:
            module.register_forward_pre_hook(lambda module, _, owners=owners: owners.discard(module))
        torch.manual_seed(1)
        for name, parameter in experts.named_parameters():
            if "bias" in name:
                parameter.data.copy_(torch.randn(parameter.shape))
        rows, grad = (torch.randn(200, 64).to(megatron.DEVICE, torch.bfloat16) for _ in range(2))
        probs = torch.rand(200, dtype=torch.float64).to(megatron.DEVICE).requires_grad_()
        out, bias = experts(rows.requires_grad_(), torch.tensor([70, 0, 129, 1]), probs)
        out.backward(grad)
        assert (bias, out.dtype, owners) == (None, torch.bfloat16, set())
        gradients = {name: each.grad for name, each in experts.named_parameters()}
        results.append({"out": out, "rows": rows.grad, "probs": probs.grad, **gradients})
    return results


BIASED, UNGATED = {"add_bias_linear": True}, {"gated_linear_unit": False}
CLAMPED = {"activation_func_clamp_value": limit_near_two(), "glu_linear_offset": 1.0}


@pytest.mark.parametrize(
    ("function", "settings", "grouped"),
    [
        ("silu", {"bias_activation_fusion": True}, False),
        (
            "silu",
            BIASED | {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True},
            True,
        ),
        ("gelu", BIASED | UNGATED, False),
        ("fast_gelu", {}, True),
        ("relu", {}, False),
        ("squared_relu", UNGATED | {"glu_linear_offset": 1.0}, True),
        ("quick_gelu", CLAMPED, False),
        ("quick_gelu", CLAMPED | {"bias_activation_fusion": True}, True),
    ],
    ids=str,
)
def test_each_activation_is_the_stock_experts(function, settings, grouped, on_ranks):
    stock, ours = on_ranks(2, on_the_same_rows, function, EP2 | settings, grouped)[0]
    assert_all_named_near(ours, stock, TOLERANCES["bf16"])


def complaint(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (TypeError, ValueError) as error:
        return str(error)
    return "none"


def refusals(group, changes):
    """When the spec is made, and when the experts are built. Megatron's own checks would need a GPU."""
    from support import megatron_ranks as megatron

    found = {}
    for name, settings in changes.items():
        if hasattr(config := megatron.configured(**EP2), name):
            vars(config).update(settings)
            spec = megatron.layer_spec()
            stock = megatron.experts_of(with_experts(spec))
            found[name] = [complaint(with_experts, spec, config), complaint(stock, 2, config)]
    return found


def test_a_setting_that_we_cannot_honour_is_refused_by_name_on_every_rank(on_ranks):
    flags = """activation_func_fp8_input_store batch_invariant_mode cpu_offloading delay_wgrad_compute
        first_last_layers_bf16 fp4_param fp8_param moe_use_legacy_grouped_gemm
        overlap_moe_expert_parallel_comm
        use_kitchen use_te_activation_func keep_mtp_in_bf16 moe_ncclep_zero_copy moe_paged_stash
        moe_single_grouped_weight moe_virtual_expert_load_balance use_transformer_engine_op_fuser"""
    values = dict.fromkeys(flags.split(), True) | {"activation_func": torch.tanh, "fp8_wgrad": False}
    values |= {"activation_func_tanh_clamp_scale": 4.0, "moe_mlp_glu_interleave_size": 32}
    changes = {name: {name: value} for name, value in values.items()}
    changes["offload_modules"] = {"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]}
    changes["moe_router_topk"] = {"moe_apply_probs_on_input": True}
    for found in on_ranks(2, refusals, changes):
        assert len(found) >= 15
        for name, complaints in found.items():
            assert all(f"cannot honour {name}=" in each for each in complaints), complaints


def check_settings(group):
    from megatron.core import __version__

    from narrowgauge.integrations.megatron import settings
    from support import megatron_ranks as megatron

    spec = megatron.layer_spec()
    wide = megatron.configured(first_last_layers_bf16=True, num_layers=2)
    assert complaint(with_experts, spec, wide, recipe="bf16") == "none"
    fused = megatron.configured(bias_activation_fusion=True, activation_func_clamp_value=2.0)
    if __version__.startswith("0.16"):
        assert "fused SwiGLU ignores it" in complaint(with_experts, spec, fused)
    elif __version__.startswith("0.21"):
        assert settings.activation_of(fused).limit == 2

    later = dataclasses.make_dataclass("Later", [("moe_novelty", int, 0)], bases=(type(wide),))
    config = later(
        num_layers=1, hidden_size=64, num_attention_heads=2, num_moe_experts=4, moe_ffn_hidden_size=32
    )
    with mock.patch.object(settings, "TransformerConfig", later):
        assert complaint(with_experts, spec, config) == "none"
        config.moe_novelty = 1
        assert "moe_novelty=1: they do not know this setting" in complaint(with_experts, spec, config)


def test_settings_that_depend_on_the_recipe_or_the_release(on_ranks):
    on_ranks(2, check_settings)


# Specs


def check_specs(group):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
    from megatron.core.transformer.moe.experts import SequentialMLP

    from support import megatron_ranks as megatron

    config = megatron.configured(num_layers=3, moe_layer_freq=[0, 1, 1], **EP2)
    layer = megatron.build_layer(config, "fp8")
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    before = repr(block)
    ours = with_experts(with_experts(block), config, recipe="mxfp8", exact=True)
    assert repr(block) == before
    assert ours.layer_specs[0] is block.layer_specs[0]
    built = megatron.experts_of(ours.layer_specs[2].submodules.mlp)(
        2, config, pg_collection=megatron.groups()
    )
    assert isinstance(built, SequentialMLP)
    assert "recipe='mxfp8', exact=True" in repr(built)

    dense = get_gpt_layer_local_spec()
    assert "must hold an MoE layer" in complaint(with_experts, dense, config)
    assert with_experts(dense, megatron.configured(num_layers=2, pipeline_model_parallel_size=2)) is dense
    own = type("OwnExperts", (SequentialMLP,), {})
    for experts in (own, megatron.ModuleSpec(own), functools.partial(own)):
        assert "got OwnExperts" in complaint(with_experts, megatron.MoESubmodules(experts=experts))
    assert "must be a TransformerConfig; got str" in complaint(with_experts, block, "fp8")

    adapted = layer.experts.local_experts[1]
    adapted.linear_fc2 = torch.nn.Sequential(adapted.linear_fc2)
    assert "linear_fc2 must be one of Megatron's own" in complaint(layer.experts, None, None, None)

    with mock.patch("megatron.core.__version__", "0.22.0"), pytest.warns(match="0.16 to 0.21.* is 0.22.0"):
        with_experts(block)
    with warnings.catch_warnings(action="error"):
        with_experts(block)


def test_only_the_stock_experts_of_a_spec_are_replaced(on_ranks):
    on_ranks(2, check_specs)


def test_a_bad_recipe_is_named():
    with pytest.raises(ValueError, match=r"recipe must be one of .*; got 'fp6'"):
        with_experts(None, recipe="fp6")
    with pytest.raises(TypeError, match="exact must be True or False"):
        with_experts(None, exact="no")


def check_offsets(group):
    from narrowgauge.integrations.megatron.experts import _offsets
    from support import megatron_ranks as megatron

    device = torch.device(megatron.DEVICE)
    for counts, ends in [([3, 0, 2], [3, 3, 5]), ([4, 4, 4], [4, 8, 12])]:
        assert_same_bits(_offsets(torch.tensor(counts), device).cpu(), torch.tensor(ends, dtype=torch.int32))
    with mock.patch.object(torch.Tensor, "to", side_effect=AssertionError("a copy from the host")):
        assert _offsets(torch.tensor([4, 4, 4]), torch.device("meta")).shape == (3,)


def test_equal_counts_are_not_copied_to_the_device(on_ranks):
    on_ranks(2, check_offsets)
