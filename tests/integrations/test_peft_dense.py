"""PEFT's adapters on a checkpoint's narrow dense layers, against PEFT's own class on the same layers."""

import copy

import peft
import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import ModelHook, add_hook_to_module
from peft.utils.hotswap import prepare_model_for_compiled_hotswap
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from narrowgauge.integrations.transformers import load
from support import checkpoints
from support.compare import assert_all_near, assert_all_same, assert_same_bits
from support.problems import gaussian
from support.ranks import own_device, worlds

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    checkpoints.tiny_model("qwen3_moe", width=128).save_pretrained(folder / "plain")
    return checkpoints.write(folder / "plain", folder, "deepseek")[0]


def lora(**options):
    return peft.LoraConfig(target_modules=["q_proj"], lora_alpha=24, init_lora_weights=False, **options)


def adapt(checkpoint, dtype=torch.bfloat16, **options):
    """The PEFT model, and its adapted layer."""
    model = load(checkpoint, dtype=dtype, device_map=own_device())
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options)).train(), model.get_submodule(QUERY)


def as_stock(layer):
    stock = copy.deepcopy(layer)
    stock.__class__ = peft.tuners.lora.Linear
    return stock


def step(layer, dtype=torch.bfloat16, autocast=None):
    layer.zero_grad()
    torch.manual_seed(0)
    x = gaussian(2, 9, 160, device=own_device(), dtype=dtype).requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = layer(x)
    out.backward(gaussian(*out.shape, device=x.device, dtype=out.dtype, seed=1))
    return out, x.grad, *(each.grad for each in layer.parameters() if each.requires_grad)


def is_fused(out):
    """Then the factors' gradients come straight from our one node."""
    return sum(hasattr(node, "variable") for node, _ in out.grad_fn.next_functions) >= 2


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)],
)
@pytest.mark.parametrize("options", [{}, {"r": 3, "use_rslora": True}])
def test_plain_lora_in_bfloat16_is_fused(dtype, autocast, options, checkpoint):
    _, layer = adapt(checkpoint, dtype, **options)
    got, want = step(layer, dtype, autocast), step(as_stock(layer), dtype, autocast)
    assert (is_fused(got[0]), is_fused(want[0])) == (True, False)
    assert [each.dtype for each in got] == [each.dtype for each in want]
    assert_all_near(got, want, 0.01)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("dtype", "autocast", "options"),
    [
        (torch.float32, None, {}),
        (torch.bfloat16, torch.float16, {}),
        (torch.bfloat16, None, {"lora_dropout": 0.1}),
        (torch.bfloat16, torch.bfloat16, {"lora_dropout": 0.1}),
        (torch.bfloat16, None, {"lora_bias": True}),
    ],
)
def test_any_other_has_pefts_bits(dtype, autocast, options, checkpoint):
    _, layer = adapt(checkpoint, dtype, **options)
    assert_all_same(step(layer, dtype, autocast), step(as_stock(layer), dtype, autocast))


def test_pefts_switches_are_followed(checkpoint):
    model, layer = adapt(checkpoint)
    with model.disable_adapter():
        assert_all_same(step(layer)[:2], step(layer.base_layer))
    model.add_adapter("second", lora(r=4))
    model.base_model.set_adapter(["default", "second"])
    assert_all_same(step(layer), step(as_stock(layer)))
    model.set_adapter("second")
    layer.set_scale("second", 0.5)
    got = step(layer)
    assert is_fused(got[0])
    assert_all_near(got, step(as_stock(layer)), 0.01)
    x, names = gaussian(2, 9, 160, device=own_device()), ["__base__", "default"]
    assert_same_bits(layer(x, adapter_names=names), as_stock(layer)(x, adapter_names=names))


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_hook_on_a_part_sees_what_it_would_in_peft(part, kind, checkpoint):
    _, layer = adapt(checkpoint)
    seen = []
    for each in (as_stock(layer), layer):
        register = getattr(each.get_submodule(part), f"register_{kind}_hook")
        register(lambda *arguments: seen.append(arguments[-1][0]))
        step(each)
    stock, ours = seen
    assert_same_bits(ours, stock)


def test_accelerates_hooks_place_the_weights(checkpoint):
    _, layer = adapt(checkpoint)
    want = step(as_stock(layer))[0]
    # As `device_map` leaves one on the base.
    add_hook_to_module(layer.base_layer, ModelHook())
    assert is_fused(step(layer)[0])
    offloaded = cpu_offload(layer.cpu(), own_device())
    assert offloaded.lora_A["default"].weight.is_meta
    assert_same_bits(offloaded(gaussian(2, 9, 160, device=own_device())), want)


def test_it_compiles_as_one_graph(checkpoint):
    _, layer = adapt(checkpoint)
    torch.compiler.reset()
    assert_all_same(step(torch.compile(layer, fullgraph=True, backend="aot_eager")), step(layer))


def test_a_scale_that_is_a_tensor_changes_without_compiling_again(checkpoint):
    model, layer = adapt(checkpoint)
    prepare_model_for_compiled_hotswap(model)
    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, backend=(counter := CompileCounterWithBackend("aot_eager"))
    )
    for scale in (3.0, 1.0, 0.5):
        layer.scaling["default"].fill_(scale)
        assert_all_near(step(compiled), step(as_stock(layer)), 0.01)
    assert counter.frame_count == 1


def step_in_shards(group, checkpoint, shards_each_factor):
    _, layer = adapt(checkpoint)
    want = step(as_stock(layer) if shards_each_factor else copy.deepcopy(layer))
    mesh = DeviceMesh.from_group(group, own_device().type)
    for module in [layer.lora_A["default"], layer.lora_B["default"]] * shards_each_factor + [layer]:
        fully_shard(module, mesh=mesh)
    out, dx, *grads = step(layer)
    shares = [each.chunk(group.size())[group.rank()] for each in want[2:]]
    assert_all_same([out, dx, *(each.to_local() for each in grads)], [*want[:2], *shares])


@worlds(distributed=(2,))
@pytest.mark.parametrize("shards_each_factor", [False, True])
def test_under_fsdp(shards_each_factor, world, checkpoint):
    world.run(step_in_shards, [()] * 2, checkpoint=checkpoint, shards_each_factor=shards_each_factor)
