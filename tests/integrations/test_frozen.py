"""Frozen narrow weights as parameters: what keeps their bytes, what is refused, and sharding them."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_init import _move_states_to_device
from torch.nn.parallel import DistributedDataParallel

import narrowgauge as ng
from narrowgauge.integrations.frozen import FrozenWeight, Packing, fields_as_bytes, is_frozen
from narrowgauge.integrations.fsdp import placement, use_narrow_collectives
from support import checkpoints
from support.checkpoints import tiny_model
from support.compare import assert_all_same, assert_near, assert_same_bits, assert_same_cast
from support.ranks import own_device, worlds

DOWN = "model.layers.0.mlp.experts.down_proj"


def frozen_model(frozen="nvfp4", family="qwen3_moe"):
    from narrowgauge.integrations.transformers import enable

    model = tiny_model(family, width=96).to(own_device())
    enable(model, frozen=frozen)
    return model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its dense layers are narrow too, and its gates and ups are pairs."""
    folder = tmp_path_factory.mktemp("frozen")
    tiny_model("qwen3_moe", width=96).save_pretrained(folder / "plain")
    return checkpoints.write(folder / "plain", folder, "deepseek")[0]


def run(model, seed=0):
    """The logits, and the gradient of the input."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1, 9, 160, generator=generator).to(own_device(), torch.bfloat16).requires_grad_()
    logits = model(inputs_embeds=x, use_cache=False).logits
    logits.float().square().mean().backward()
    return logits, x.grad


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    format=st.sampled_from(["fp8_128x128", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4"]),
    stack=st.sampled_from([(), (1,), (5,)]),
    rows=st.integers(1, 140),
    blocks=st.integers(1, 5),
    parts=st.integers(1, 2),
    pieces=st.integers(1, 7),
)
def test_a_weight_cut_at_any_rows_and_joined_again_is_whole(format, stack, rows, blocks, parts, pieces):
    x = torch.randn(parts, *stack, rows, 32 * blocks, generator=torch.Generator().manual_seed(0))
    casts = [ng.quantize(each, format) for each in x]
    weight = FrozenWeight.empty(Packing(format, (*stack, parts * rows, 32 * blocks), parts), x.dtype, "cpu")
    for part, cast in zip(weight.parts, casts, strict=True):
        for target, source in zip(fields_as_bytes(part), fields_as_bytes(cast), strict=True):
            target.copy_(source)
    shards = [shard.clone() for shard in weight.chunk(pieces)]
    for part, cast in zip(torch.cat(shards).parts, casts, strict=True):
        assert_same_cast(part, cast)
    if len(shards) > 1:
        with pytest.raises(RuntimeError, match="a shard of a frozen weight cannot be used"):
            shards[0].dequantize()


@pytest.mark.parametrize(
    ("family", "frozen"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4"), ("llama4", "nvfp4")]
)
def test_enable_narrows_the_experts_and_nothing_else(family, frozen):
    before, model = tiny_model(family, width=96).to(own_device()), frozen_model(frozen, family)
    for (name, weight), old in zip(model.named_parameters(), before.parameters(), strict=True):
        assert (weight.shape, weight.dtype, weight.device) == (old.shape, old.dtype, old.device)
        assert is_frozen(weight) == (not weight.requires_grad) == (weight.dim() == 3), name
        if is_frozen(weight):
            stack = old if family == "qwen3_moe" else old.mT
            assert_same_cast(weight.quantized, ng.quantize(stack, frozen.replace("fp8", "fp8_128x128")))


def test_a_refused_model_is_unchanged():
    from narrowgauge.integrations.transformers import enable

    model = tiny_model("qwen3_moe", width=48)
    with pytest.raises(ValueError, match=f"multiple of 32 inputs; {DOWN} has 48"):
        enable(model, frozen="mxfp4")
    assert not any(map(is_frozen, model.parameters()))
    assert "narrowgauge" not in model.config._experts_implementation
    with pytest.raises(ValueError, match=r"on meta\. load\(path, frozen="):
        enable(copy.deepcopy(model).to("meta"), frozen="fp8")
    enable(model, frozen="fp8")
    enable(model, frozen="fp8")
    with pytest.raises(ValueError, match="is frozen in fp8_128x128"):
        enable(model, frozen="nvfp4")


def test_moving_copying_and_storing_keep_the_bytes(checkpoint):
    from accelerate import cpu_offload

    from narrowgauge.integrations.transformers import load

    model = load(checkpoint, device_map=own_device())
    with torch.inference_mode():
        # What it leaves behind must serve for training.
        model(torch.tensor([[3]], device=own_device()))
        state = model.state_dict()
    wanted, file = run(model), io.BytesIO()
    torch.save(state, file)
    emptied = copy.deepcopy(model).to("meta").to_empty(device=own_device())
    emptied.model.rotary_emb = model.model.rotary_emb
    emptied.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    moved = copy.deepcopy(model).cpu()
    moved.model.layers.to(torch.float32).to(torch.bfloat16)
    for other in (emptied, moved.to(own_device()), pickle.loads(pickle.dumps(model))):
        weight = other.get_parameter(DOWN)
        assert isinstance(weight, nn.Parameter)
        assert weight.packed.data_ptr() != model.get_parameter(DOWN).packed.data_ptr()
        assert_all_same(run(other), wanted)
    assert_same_bits(run(cpu_offload(moved, own_device()))[0], wanted[0])
    # As PEFT's prepare_model_for_kbit_training does.
    weight.data = weight.data.to("cpu", torch.float32)
    assert (weight.dtype, weight.quantized.device.type) == (torch.float32, "cpu")


def test_fully_shard_can_move_a_frozen_weight_to_its_device():
    """As it does when Trainer shards a model that is on the host. Without a GPU, only meta is elsewhere."""
    model = frozen_model().cpu()
    weight, state = model.get_parameter(DOWN), model.state_dict()
    device = own_device() if torch.cuda.is_available() else torch.device("meta")
    _move_states_to_device([weight], [], device)
    assert (weight.device, weight.quantized.device, weight.requires_grad) == (device, device, False)
    assert state[DOWN].device.type == "cpu"
    with pytest.raises(RuntimeError, match="has no gradient"):
        weight.requires_grad_()


def test_gradients_arithmetic_and_saving_are_refused(tmp_path):
    model = frozen_model()
    weight = model.get_parameter(DOWN)
    values, before = weight.dequantize(), weight.packed.clone()
    for ask in (weight.requires_grad_, model.requires_grad_, lambda: setattr(weight, "requires_grad", True)):
        with pytest.raises(RuntimeError, match=r"frozen in nvfp4 has no gradient\. Train adapters"):
            ask()
    for use in (
        lambda: values + weight,
        lambda: weight.data.add_(values),
        lambda: setattr(weight, "data", values),
        lambda: weight.copy_(values),
        lambda: weight.copy_(frozen_model("fp8").get_parameter(DOWN)),
        lambda: values.copy_(weight),
        lambda: weight[0],
        lambda: weight.mT,
        lambda: weight.to(torch.float8_e4m3fn),
        lambda: torch.cat([values, weight]),
    ):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode(), pytest.raises(RuntimeError, match=r"frozen in nvfp4.*enable\(model\).*merge there"):
                use()
    assert torch.equal(weight.packed, before)
    for whole in (model, model.model):
        with pytest.raises(ValueError, match="cannot be saved whole"):
            whole.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_frozen_layers_compile_as_one_graph(checkpoint):
    from narrowgauge.integrations.transformers import load

    model = load(checkpoint, device_map=own_device())
    wanted, layer = run(model), model.model.layers[0]
    for module in (layer.mlp, layer.self_attn.q_proj):
        module.compile(fullgraph=True, backend="aot_eager")
    assert_all_same(run(model), wanted)


def compare_under_fsdp(group, folder):
    from narrowgauge.integrations.transformers import load

    whole, model = (load(folder, device_map=own_device()) for _ in range(2))
    mesh, ranks = DeviceMesh.from_group(group, own_device().type), group.size()
    model.to(torch.float32)
    for module in (model.model.layers[0], model):
        fully_shard(
            module,
            mesh=mesh,
            shard_placement_fn=lambda weight: placement(weight, ranks=ranks),
            mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        )
    shard, full = model.get_parameter(DOWN).to_local(), whole.get_parameter(DOWN)
    assert shard.packed.untyped_storage().nbytes() == full.packed.nbytes // 4 * -(-4 // ranks)
    for step in range(3):
        if step == 2:
            use_narrow_collectives(model, all_gather=None, reduce_scatter=None)
        assert_all_same(run(model, step), run(whole, step))
    # torch 2.11 crashes in gathering a CUDA DTensor over gloo.
    if own_device().type == "cuda" and dist.get_backend(group) == "gloo":
        return
    router = "model.layers.0.mlp.gate.weight"
    assert_near(model.get_parameter(router).grad.full_tensor(), whole.get_parameter(router).grad, 0.01)
    dcp.save(model.state_dict(), checkpoint_id=folder / f"sharded-{ranks}", process_group=group)
    shard.packed.zero_()
    dcp.load(model.state_dict(), checkpoint_id=folder / f"sharded-{ranks}", process_group=group)
    gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for name, weight in whole.named_parameters():
        if is_frozen(weight):
            assert_same_bits(gathered[name].dequantize().bfloat16(), weight.dequantize())


# Three ranks cut 4 experts into 2, 2 and none, and a dense layer within a block.
@worlds(distributed=(2, 3))
def test_fsdp_shards_and_gathers_the_bytes(world, checkpoint):
    world.run(compare_under_fsdp, [()] * world.size, folder=checkpoint)


def compare_under_ddp(group):
    alone, model = frozen_model(), frozen_model()
    for module in (alone, model):
        module.model.embed_tokens.requires_grad_(False)
    run(DistributedDataParallel(model, process_group=group), group.rank())
    for rank in range(group.size()):
        run(alone, rank)
    assert_near(model.lm_head.weight.grad * group.size(), alone.lm_head.weight.grad, 0.01)
    with pytest.raises(RuntimeError, match="cpu_ram_efficient_loading off"):
        dist.broadcast(model.get_parameter(DOWN), group=group, group_src=0)


@worlds(distributed=(2,))
def test_ddp_takes_a_model_with_frozen_weights(world):
    world.run(compare_under_ddp, [()] * 2)


def compare_split(group):
    from narrowgauge.integrations.transformers import split_experts

    whole, split = frozen_model(), frozen_model()
    split_experts(split, DeviceMesh.from_group(group, own_device().type), capacity=2 * 9 * 4)
    assert split.get_parameter(DOWN).to_local().quantized.shape == (2, 160, 96)
    for got, want in zip(run(split, group.rank()), run(whole, group.rank()), strict=True):
        assert_near(got, want, 0.02)


@worlds(distributed=(2,))
def test_frozen_experts_can_be_split(world):
    world.run(compare_split, [()] * 2)
