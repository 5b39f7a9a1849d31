"""PEFT's adapters inside the fused layer, against stock PEFT on transformers' own experts."""

import copy
import io

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode

from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import enable, split_experts
from support import tiny_models
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.paths import watching_paths
from support.ranks import own_device, worlds
from support.synchronization import forbidding_synchronization
from support.tiny_models import build

TOKENS = torch.arange(44).view(2, 22)
TOLERANCE = 0.02
on_both = pytest.mark.parametrize("frozen", [None, "fp8"])


def lora(**options):
    return tiny_models.lora(init_lora_weights=False, **options)


def adapt(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(**options))


def add(model, name, **options):
    torch.manual_seed(2)
    model.add_adapter(name, lora(**options))


def pair(device, family="qwen3_moe", frozen=None):
    """Our model, and a stock one with the values that ours holds."""
    ours, stock = build(family).to(device), build(family).to(device)
    enable(ours, recipe="bf16", frozen=frozen)
    for name, weight in ours.named_parameters():
        if is_frozen(weight):
            stock.get_parameter(name).data.copy_(weight.dequantize())
    return ours, stock


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS.to(model.device), use_cache=False).logits


def step(model):
    tokens = TOKENS.to(model.device)
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return output.logits, *torch.autograd.grad(output.loss, trained)


def assert_fused_like(ours, stock):
    """PEFT forms W + BA as a parametrization, for the length of the experts' call."""
    rebuilt = []
    experts = next(each for each in ours.modules() if isinstance(each, ParamWrapper)).get_base_layer()
    with (
        watching_paths() as paths,
        experts.register_forward_pre_hook(lambda own, _: rebuilt.append(hasattr(own, "parametrizations"))),
    ):
        got = step(ours)
    assert (paths, rebuilt) == (["fused"], [False])
    assert_all_near(got, step(stock), TOLERANCE)


@on_both
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_adapters_made_after_enable_are_fused(family, frozen, device):
    ours, stock = map(adapt, pair(device, family, frozen))
    assert_fused_like(ours, stock)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_enable_takes_adapters_and_says_so(family, device):
    ours, stock = (adapt(build(family).to(device)) for _ in range(2))
    add_hook_to_module(next(each for each in ours.modules() if isinstance(each, ParamWrapper)), ModelHook())
    report = enable(ours, recipe="bf16")
    assert str(report).startswith("narrowgauge experts in bf16: 1 fused; adapters fused in 1\n")
    assert report.adapted == (report.layers[0].name,)
    assert_fused_like(ours, stock)


class Shapes(TorchDispatchMode):
    """Those of all new tensors in the weights' dtype. The casts that the recipe makes are narrower."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and not op.is_view and each.dtype == torch.float32:
                self.seen.add(tuple(sorted(each.shape)))
        return result


def test_no_whole_weight_or_gradient_is_formed(device):
    ours, stock = map(adapt, pair(device))
    stacks = {tuple(sorted(weight.shape)) for weight in ours.parameters() if weight.dim() == 3}
    for model, wanted in ((stock, stacks), (ours, set())):
        with Shapes() as shapes:
            step(model)
        assert shapes.seen & stacks == wanted


# PEFT applies the patterns to parameters, and then says that they matched no module.
@pytest.mark.filterwarnings("ignore:.*_pattern keys did not match")
@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": ["experts.down_proj"]},
        {"target_parameters": ["experts.gate_up_proj"], "use_rslora": True},
        {"rank_pattern": {"down_proj": 5}, "alpha_pattern": {"gate_up_proj": 1}},
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"], "target_parameters": None},
        {"target_modules": "all-linear", "target_parameters": None},
    ],
)
def test_targets_and_scalings(options, device):
    assert_fused_like(*(adapt(each, **copy.deepcopy(options)) for each in pair(device)))


def test_a_scale_that_is_a_tensor_is_not_read_by_the_host(device):
    ours, stock = map(adapt, pair(device))
    for model, scale in ((ours, torch.tensor(0.7, device=device)), (stock, 0.7)):
        for wrapper in (each for each in model.modules() if isinstance(each, ParamWrapper)):
            wrapper.scaling["default"] = scale
    torch.compiler.reset()
    ours.get_base_model().model.layers[0].mlp.compile(fullgraph=True, backend="aot_eager")
    assert_all_near(step(ours), step(stock), TOLERANCE)


def test_an_adapter_on_a_bias_beside_those_on_the_weights(device):
    targets = ["experts.gate_up_proj", "experts.gate_up_proj_bias", "experts.down_proj"]
    ours, stock = (adapt(each, target_parameters=targets) for each in pair(device, "gpt_oss", "fp8"))
    assert enable(ours, recipe="bf16").adapted
    assert_all_near(step(ours), step(stock), TOLERANCE)


@settings(max_examples=5)
@given(
    st.sampled_from(["qwen3_moe", "llama4_text"]),
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 1, 8])), min_size=2, max_size=3),
)
def test_several_active_adapters_add_up(device, family, ranks_and_alphas):
    models = [adapt(each) for each in pair(device, family)]
    for model in models:
        for index, (rank, alpha) in enumerate(ranks_and_alphas):
            add(model, f"extra{index}", r=rank, lora_alpha=alpha)
        model.base_model.set_adapter([f"extra{index}" for index in range(len(ranks_and_alphas))])
    assert_fused_like(*models)


@on_both
def test_disabled_adapters_leave_the_base_model(frozen, device):
    model, _ = pair(device, frozen=frozen)
    base = logits(model)
    model = adapt(model)
    adapted = logits(model)
    with model.disable_adapter():
        assert_same_bits(logits(model), base)
    assert (adapted - base).norm() > 0.1 * base.norm()
    assert_same_bits(logits(model), adapted)
    assert_same_bits(logits(model.unload()), base)


def test_merging_follows_stock(device):
    ours, stock = map(adapt, pair(device))
    for change in ("merge_adapter", "unmerge_adapter", "merge_adapter"):
        for model in (ours, stock):
            getattr(model, change)()
        assert_near(logits(ours), logits(stock), TOLERANCE)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_near(logits(ours), logits(stock), TOLERANCE)
    ours, stock = ours.merge_and_unload(), stock.merge_and_unload()
    assert_all_same(ours.parameters(), stock.parameters())
    assert_near(logits(ours), logits(stock), TOLERANCE)


@pytest.mark.parametrize("is_frozen_first", [False, True])
def test_merging_into_a_frozen_weight_raises_and_changes_nothing(is_frozen_first, device):
    model = adapt(pair(device, frozen="fp8" if is_frozen_first else None)[0], target_modules=["q_proj"])
    if not is_frozen_first:
        enable(model, frozen="fp8")
    before, wrapper = logits(model), model.model.model.layers[0].mlp.experts
    for merge in (model.merge_adapter, model.merge_and_unload, wrapper.merge):
        with pytest.raises(ValueError, match=r"frozen down_proj of Qwen3MoeExperts.*bfloat16 copy"):
            merge()
        assert not model.get_model_status().merged_adapters
        assert_same_bits(logits(model), before)


def test_an_adapter_on_attention_alone_merges_beside_frozen_experts(device):
    model = adapt(pair(device, frozen="fp8")[0], target_modules=["q_proj"], target_parameters=None)
    assert_near(logits(model), logits(model.merge_and_unload()), TOLERANCE)


@on_both
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_files_are_those_of_stock_and_load_both_ways(family, frozen, tmp_path, device):
    for name, model in zip(("ours", "stock"), pair(device, family, frozen), strict=True):
        adapt(model).save_pretrained(tmp_path / name)
    files = [(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("ours", "stock")]
    assert files[0] == files[1]
    ours, stock = pair(device, family, frozen)
    ours = peft.PeftModel.from_pretrained(ours, tmp_path / "stock", is_trainable=True)
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "ours", is_trainable=True)
    assert_fused_like(ours, stock)
    ours.load_adapter(tmp_path / "stock", "second")
    ours.set_adapter("second")
    ours.delete_adapter("default")
    assert_fused_like(ours, stock)


@on_both
def test_copies_have_adapters_of_their_own(frozen, device):
    ours, stock = map(adapt, pair(device, frozen=frozen))
    torch.save(ours, file := io.BytesIO())
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for weight in ours.parameters():
        if weight.requires_grad:
            weight.data.zero_()
    for each in copies:
        assert_fused_like(each, stock)


def test_switching_back_is_stock_peft(device):
    ours, stock = map(adapt, pair(device))
    ours.set_experts_implementation("eager")
    assert_same_bits(logits(ours), logits(stock))
    assert all(type(each).__module__.split(".")[0] != "narrowgauge" for each in stock.modules())


def test_an_older_peft_runs_its_own_way(monkeypatch, device):
    monkeypatch.setattr(peft, "__version__", "0.16.0")
    ours, stock = map(adapt, pair(device))
    assert not enable(ours, recipe="bf16").adapted
    assert type(ours.model.model.layers[0].mlp.experts) is ParamWrapper
    assert_near(logits(ours), logits(stock), TOLERANCE)


def test_a_batch_of_mixed_adapters_is_refused_as_in_stock(device):
    model = adapt(pair(device)[0]).eval()
    with pytest.raises(ValueError, match="does not support mixed"):
        model(input_ids=TOKENS.to(device), adapter_names=["default", "__base__"])


class Doubling(ParamWrapper):
    def get_delta_factors(self, name):
        lhs, rhs, scaling = super().get_delta_factors(name)
        return lhs, rhs, 2 * scaling


def test_a_wrapper_that_we_do_not_know_runs_its_own_way_and_is_reported(device):
    ours, stock = map(adapt, pair(device))
    for model in (ours, stock):
        model.model.model.layers[0].mlp.experts.__class__ = Doubling
    report = enable(ours, recipe="bf16")
    assert (report.layers[0].path, report.adapted) == ("unfused", ())
    assert "PEFT rebuilds down_proj" in report.layers[0].reason
    assert_all_near(step(ours), step(stock), TOLERANCE)


def test_a_variant_on_a_frozen_weight_is_reported_and_refused(device):
    model = adapt(pair(device, frozen="fp8")[0])
    model.model.model.layers[0].mlp.experts.lora_dropout["default"] = nn.Dropout()
    assert enable(model).layers[0].path == "unfused"
    with pytest.raises(ValueError, match="frozen down_proj must be plain LoRA"):
        logits(model)


@on_both
def test_the_wrappers_compile_as_one_graph(frozen, device):
    model = adapt(pair(device, frozen=frozen)[0])
    wanted = step(model)
    torch.compiler.reset()
    model.model.model.layers[0].mlp.experts.compile(fullgraph=True, backend="aot_eager")
    assert_all_near(step(model), wanted, 1e-3)


@pytest.mark.gpu
@on_both
def test_the_host_does_not_wait(frozen, device):
    model = adapt(pair(device, frozen=frozen)[0])
    block, x = model.model.model.layers[0].mlp, torch.randn(2, 9, tiny_models.HIDDEN, device=device)
    block(x).sum().backward()
    with forbidding_synchronization():
        block(x).sum().backward()


def compare_split_with_one_rank(group, frozen):
    """Each rank holds the whole adapter, and has gradients for its own experts."""
    device, rank = own_device(), group.rank()
    whole, split = (pair(device, frozen=frozen)[0] for _ in range(2))
    split_experts(split, DeviceMesh.from_group(group, device.type), capacity=TOKENS.numel() * 2)
    whole, split, tokens = adapt(whole), adapt(split), TOKENS.to(device)
    results = [model(input_ids=own).logits for model, own in ((whole, tokens), (split, tokens[rank, None]))]
    assert_near(results[1][0], results[0][rank], TOLERANCE)
    for each in results:
        each.square().sum().backward()
    for got, want in zip(split.parameters(), whole.parameters(), strict=True):
        if want.requires_grad:
            torch.distributed.all_reduce(got.grad, group=group)
            assert_near(got.grad, want.grad, TOLERANCE)


@worlds(distributed=(2,))
@on_both
def test_adapters_on_split_experts(frozen, world):
    world.run(compare_split_with_one_rank, [()] * 2, frozen=frozen)
