"""Trainer and TRL on experts that `load` has split, against the same runs on stock experts and FSDP2."""

import contextlib
import functools
import io
import json
import re
import runpy
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import narrowgauge as ng
from narrowgauge.core.tensor_files import StoredTensor
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import MuonFactory, enable, load, split_experts
from support import checkpoints, tiny_models, trainers
from support.compare import assert_near, assert_same_bits
from support.manual import ROOT
from support.paths import watching_paths
from support.ranks import own_device
from support.trainers import as_under_torchrun, on_ranks

TEXTS = [" ".join(map(str, range(count, count + 1 + count * 7 % 11))) for count in range(32)]
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


class Run(NamedTuple):
    """Without a recipe, it is of stock experts."""

    model: str
    recipe: str | None = None
    expert_parallel: int = 2
    adapted: bool = False
    method: str | None = None  # TRL's
    steps: int = 30
    resume: str | None = None
    options: dict = {}  # noqa: RUF012


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """gpt-oss sends no token to its last two experts, and so all of them to one rank of two."""
    root, gpt_oss = tmp_path_factory.mktemp("models"), tiny_models.build("gpt_oss")
    gpt_oss.model.layers[0].mlp.router.bias.data[2:] = -100
    gpt_oss.bfloat16().save_pretrained(root / "gpt_oss")
    tiny_models.save(root / "qwen")
    checkpoints.write(root / "qwen", root, "deepseek")
    return {name: str(root / name) for name in ("qwen", "gpt_oss", "narrow", "decoded")}


def open_model(run):
    if run.recipe is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            run.model, dtype=torch.bfloat16, experts_implementation="eager"
        )
    else:
        model = load(run.model, recipe=run.recipe, expert_parallel=run.expert_parallel)
    if not run.adapted:
        return model
    # So that both factors have a gradient in the first step.
    torch.manual_seed(1)
    lora = tiny_models.lora(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def make_trainer(run, folder, model=None, **keywords):
    model = open_model(run) if model is None else model
    options = {"max_steps": run.steps, "per_device_train_batch_size": 2, "learning_rate": 0.002, "bf16": True}
    options |= {"max_grad_norm": 0.1, "save_strategy": "no", **FSDP, **run.options}
    if run.method is not None:
        return trainers.trl_trainer(run.method, model, folder, **options)
    rows = [{"input_ids": [*text.encode()], "labels": [*text.encode()]} for text in TEXTS]
    args, collator = trainers.arguments(folder, **options), transformers.DataCollatorForSeq2Seq
    return transformers.Trainer(model, args, collator(tiny_models.tokenizer()), rows, rows[:8], **keywords)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class FirstGradients(transformers.TrainerCallback):
    """As the optimizer gets them, after clipping."""

    gradients = None

    def on_pre_optimizer_step(self, *_, model, **__):
        if self.gradients is None:
            named = model.named_parameters()
            self.gradients = {name: whole(each.grad).clone() for name, each in named if each.requires_grad}


def train(group, run, folder):
    run, tokens, gathered = Run(*run), [], set()
    with as_under_torchrun(), watching_paths() as paths:
        trainer = make_trainer(run, folder)
        trainer.add_callback(first := FirstGradients())
        experts = next(each for each in trainer.model.modules() if "down_proj" in dict(each._parameters))
        experts.register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0])))
        experts.register_forward_pre_hook(
            lambda own, _: gathered.add(type(own.down_proj.to_local()).__name__ if run.recipe else None)
        )
        trainer.train(run.resume)
        trainer.save_model()
    assert set(paths) == ({"fused"} if run.recipe else set())
    assert isinstance(experts, FSDPModule) == bool(run.recipe)
    history = [entry for entry in trainer.state.log_history if "loss" in entry]
    return {
        "losses": [entry["loss"] for entry in history],
        "norms": [entry["grad_norm"] for entry in history],
        "gradients": first.gradients,
        "tokens": tokens,
        "gathered": gathered,
        "groups": [group | {"params": len(group["params"])} for group in trainer.optimizer.param_groups],
    }


@pytest.fixture
def train_on(trainer_ranks, tmp_path):
    def run_on(ranks, run, name="run"):
        """Rank 0's results, with all ranks' counts of tokens."""
        if run.method is not None:
            pytest.importorskip("trl", reason="needs TRL, which the finetune extra has")
        results = trainer_ranks(ranks).run(train, [()] * ranks, run=tuple(run), folder=str(tmp_path / name))
        assert all(each["norms"] == results[0]["norms"] for each in results)
        return results[0] | {"tokens": torch.tensor([each["tokens"] for each in results])}

    return run_on


def assert_first_step(got, want, tolerance):
    assert want["norms"][0] > 0.1, "clipping must have had work to do"
    assert got["norms"][0] == pytest.approx(want["norms"][0], rel=tolerance / 2)
    assert got["gradients"].keys() == want["gradients"].keys()
    for name, gradient in want["gradients"].items():
        # The router's is a difference between experts' outputs.
        assert_near(got["gradients"][name], gradient, tolerance * (2 if ".gate." in name else 1))


def saved(folder):
    return checkpoints.read_tensors(folder)


def assert_same_training(ours, stock, start, tolerance):
    """Of two saved models: the same tensors, which have moved the same way."""
    ours, stock = saved(ours), saved(stock)
    assert {name: each.shape for name, each in ours.items()} == {n: each.shape for n, each in stock.items()}
    for name in (name for name in stock if "experts" in name):
        assert_near(ours[name].float() - start.get(name, 0), stock[name] - start.get(name, 0), tolerance)


LAYOUTS = pytest.mark.parametrize(("ranks", "expert_parallel"), [(2, 2), (4, 2), (4, 4)])


@on_ranks
@LAYOUTS
def test_a_full_fine_tune_follows_stock(ranks, expert_parallel, models, train_on, tmp_path):
    run = Run(models["qwen"], expert_parallel=expert_parallel, options={"weight_decay": 0.1})
    stock, ours = train_on(ranks, run, "stock"), train_on(ranks, run._replace(recipe="fp8"), "ours")
    assert stock["losses"][-1] < stock["losses"][0] - 1
    assert ours["losses"] == pytest.approx(stock["losses"], rel=0.01)
    assert ours["groups"] == stock["groups"]
    assert ("Precast" in ours["gathered"]) == (ranks > expert_parallel)
    assert_first_step(ours, stock, 0.1)
    assert_first_step(train_on(ranks, run._replace(recipe="bf16", steps=1)), stock, 0.02)
    start = saved(Path(models["qwen"]))
    assert saved(tmp_path / "ours").keys() == start.keys()
    assert_same_training(tmp_path / "ours", tmp_path / "stock", start, 0.25)


@on_ranks
@LAYOUTS
def test_sft_of_adapters_on_frozen_experts_follows_stock(ranks, expert_parallel, models, train_on, tmp_path):
    run = Run(models["decoded"], expert_parallel=expert_parallel, adapted=True, method="SFT")
    stock, run = train_on(ranks, run, "stock"), run._replace(model=models["narrow"], recipe="fp8")
    ours = train_on(ranks, run, "ours")
    assert stock["losses"][-1] < stock["losses"][0] - 0.3
    assert ours["losses"] == pytest.approx(stock["losses"], rel=0.01)
    assert_first_step(ours, stock, 0.2)
    assert_first_step(train_on(ranks, run._replace(recipe="bf16", steps=1)), stock, 0.03)
    assert_same_training(tmp_path / "ours", tmp_path / "stock", {}, 0.1)
    base = transformers.AutoModelForCausalLM.from_pretrained(models["decoded"])
    opened = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base, tmp_path / "ours"))
    for name, weight in saved(tmp_path / "ours").items():
        assert_same_bits(opened[name].cpu(), weight.float())


@on_ranks
@pytest.mark.parametrize(
    ("ranks", "adapted", "state_dict_type"),
    [(2, False, "FULL"), (2, True, "FULL"), (4, False, "FULL"), (4, False, "SHARDED"), (4, True, "SHARDED")],
)
def test_a_checkpoint_moves_both_ways(ranks, adapted, state_dict_type, models, train_on, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 0.01}
    options["fsdp_config"] = {"state_dict_type": f"{state_dict_type}_STATE_DICT"}
    stock = Run(models["decoded" if adapted else "qwen"], adapted=adapted, steps=4, options=options)
    runs = {
        "stock": stock,
        "ours": stock._replace(model=models["narrow" if adapted else "qwen"], recipe="bf16"),
    }
    losses = {name: train_on(ranks, run, name)["losses"] for name, run in runs.items()}
    for writer, reader in (("ours", "ours"), ("ours", "stock"), ("stock", "ours")):
        resumed = runs[reader]._replace(resume=str(tmp_path / writer / "checkpoint-2"))
        tolerance = 0 if reader == writer else 0.002
        assert train_on(ranks, resumed)["losses"] == pytest.approx(losses[writer], rel=tolerance, abs=0)


@on_ranks
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}),
        (2, {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        (4, {"fsdp_config": {"activation_checkpointing": True}, "bf16": False}),
    ],
)
def test_longer_batches_and_idle_ranks_lose_no_token(ranks, options, models, train_on):
    options = options | {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
    run = Run(models["gpt_oss"], steps=3, options=options | {"train_sampling_strategy": "sequential"})
    stock, ours = train_on(ranks, run), train_on(ranks, run._replace(recipe="bf16"))
    pair = ours["tokens"][:2]
    assert (pair[0] != pair[1]).any()
    assert pair.sum(0).max() > 2 * pair[:, 0].max(), "a later batch must not fit the first one's capacity"
    (down,) = (each for name, each in ours["gradients"].items() if name.endswith("experts.down_proj"))
    assert not down[2:].any()
    assert_first_step(ours, stock, 0.03)
    assert ours["losses"] == pytest.approx(stock["losses"], rel=0.003)


def evaluate_train_and_generate(group, path, folder):
    """On a model from `split_experts`, with Muon, and through a second Trainer."""
    results = []
    for is_split in (False, True):
        with as_under_torchrun():
            enable(model := open_model(Run(path)), recipe="bf16")
            if is_split:
                split_experts(model, dist.init_device_mesh(own_device().type, (group.size(),)))
            muon = (MuonFactory, {"lr": 0.01})
            trainer = make_trainer(Run(path, steps=2), folder, model, optimizer_cls_and_kwargs=muon)
            before = trainer.evaluate()["eval_loss"]
            head = whole(model.lm_head.weight).float().clone()
            trainer.train()
            after = make_trainer(Run(path), folder, model).evaluate()["eval_loss"]
            results.append((before, after))
    assert not torch.equal(whole(model.lm_head.weight).bfloat16().float(), head)
    prompt = torch.tensor([[*b"12 13"[group.rank() :]]], device=own_device())
    assert model.generate(prompt, min_new_tokens=2, max_new_tokens=2).shape[1] == prompt.shape[1] + 2
    return results


@on_ranks
def test_evaluating_around_training_with_muon(models, trainer_ranks, tmp_path):
    options = {"path": models["qwen"], "folder": str(tmp_path)}
    (unsplit, (before, after)), _ = trainer_ranks(2).run(evaluate_train_and_generate, [()] * 2, **options)
    assert before == pytest.approx(unsplit[0], rel=0.001)
    assert after < before - 0.3


@on_ranks
def test_dpo_follows_stock(models, train_on):
    run = Run(models["decoded"], adapted=True, method="DPO", steps=3)
    stock, ours = train_on(2, run), train_on(2, run._replace(model=models["narrow"], recipe="bf16"))
    assert ours["losses"] == pytest.approx(stock["losses"], rel=0.03)


def run_example(group, *words):
    script = runpy.run_path(str(ROOT / "examples" / "finetune.py"))
    with as_under_torchrun(), watching_paths() as paths, contextlib.redirect_stdout(io.StringIO()) as printed:
        script["main"](words)
    return set(paths), printed.getvalue()


@on_ranks
def test_the_example_trains_on_split_experts(models, trainer_ranks, tmp_path):
    pytest.importorskip("trl", reason="needs TRL, which the finetune extra has")
    tiny_models.tokenizer().save_pretrained(models["narrow"])
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in TEXTS))
    options = f"--out {tmp_path}/adapter --expert-parallel 2 --batch-size 2 --lr 0.01"
    (paths, printed), (_, others) = trainer_ranks(2).run(
        run_example, [(models["narrow"], str(data), *options.split())] * 2
    )
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", printed).groups())
    assert (paths, after < before - 0.1, "held-out" in others) == ({"fused"}, True, False)
    assert any("experts" in name and each.any() for name, each in saved(tmp_path / "adapter").items())


# Loading


def read_own_share(group, path, folder, frozen):
    """The bytes that this rank read of each tensor."""
    read, counts = StoredTensor.read_into, {}

    def counting(stored, out):
        counts.setdefault(stored.name, []).append(out.nbytes)
        read(stored, out)

    with mock.patch.object(StoredTensor, "read_into", counting):
        model = load(path, frozen=frozen, expert_parallel=group.size(), capacity=64)
    reference = load(path, frozen=frozen, device_map=own_device())
    for (name, got), want in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert isinstance(got, DTensor) == (".experts." in name)
        assert (got.shape, got.dtype, got.requires_grad) == (want.shape, want.dtype, want.requires_grad)
        own = got.to_local() if isinstance(got, DTensor) else got
        own, want = (each.dequantize() if is_frozen(each) else each for each in (own, want))
        assert_same_bits(own, want.chunk(group.size())[group.rank()] if isinstance(got, DTensor) else want)
    tokens = torch.arange(3, 9, device=own_device())[None] + group.rank()
    assert_near(model.to(own_device())(tokens).logits, reference(tokens).logits, 0.1)
    if not any(map(is_frozen, model.parameters())):
        state = {name: whole(each) for name, each in model.state_dict().items()}
        model.save_pretrained(f"{folder}/ours", state_dict=state)
        reference.save_pretrained(f"{folder}/stock")
    return {name: sum(sizes) for name, sizes in counts.items()}


@on_ranks
@pytest.mark.parametrize(
    ("family", "layout", "frozen"),
    [
        ("mixtral", None, None),
        ("granite", None, None),
        ("llama4", None, None),
        ("qwen3_moe", None, "nvfp4"),
        ("qwen3_moe", "deepseek", None),
        ("qwen3_moe", "modelopt-nvfp4", None),
        ("gpt_oss", "gpt-oss", None),
    ],
)
def test_each_rank_reads_only_its_experts(family, layout, frozen, trainer_ranks, tmp_path):
    checkpoints.tiny_model(family, width=32).save_pretrained(path := tmp_path / "model")
    if layout is not None:
        path, _ = checkpoints.write(path, tmp_path, layout, is_transposed=family == "gpt_oss")
    stored = saved(path)
    if layout == "modelopt-nvfp4":
        # So only the second rank has a gate and an up that cannot be joined.
        stored["model.layers.0.mlp.experts.3.up_proj.weight_scale_2"] *= 2
        checkpoints.write_tensors(path, stored)
    options = {"path": str(path), "folder": str(tmp_path), "frozen": frozen}
    counts = trainer_ranks(2).run(read_own_share, [()] * 2, **options)
    # Biases, and NVFP4's one number for each matrix, are read by all.
    names = [name for name in stored if re.search("experts|put_linear", name) and stored[name].dim() > 1]
    names = [name for name in names if not name.endswith("_bias")]
    assert len(names) >= 2
    for rank, own in enumerate(counts):
        for name in names:
            expert = re.search(r"experts\.(\d)", name)
            share = int(expert[1]) // 2 == rank if expert else 0.5
            assert own.get(name, 0) == share * stored[name].nbytes, name
    if layout is None and frozen is None:
        assert saved(tmp_path / "ours").keys() == stored.keys()
        for name, tensor in saved(tmp_path / "ours").items():
            assert_same_bits(tensor, stored[name])


def save_an_adapter(group, path, folder):
    with as_under_torchrun():
        trainer = make_trainer(Run(path, "bf16", adapted=True, steps=1), folder)
        trainer.train()
        return list(trainer.accelerator.get_state_dict(trainer.model)), list(trainer.model.state_dict())


@on_ranks
def test_saving_an_adapter_gathers_no_expert(models, trainer_ranks, tmp_path):
    options = {"path": models["qwen"], "folder": str(tmp_path)}
    (gathered, held), _ = trainer_ranks(2).run(save_an_adapter, [()] * 2, **options)
    assert {name.rpartition(".")[2] for name in {*held} - {*gathered}} == {"gate_up_proj", "down_proj"}


# Bad input


def refuse_settings(group, path, folder):
    def trainer_with(options, model=None, **keywords):
        with as_under_torchrun():
            return make_trainer(Run(path, "bf16", options=options), folder, model, **keywords)

    opened = functools.partial(load, path, expert_parallel=2)
    model = opened()
    refused = {
        "needs FSDP2 for split experts: pass fsdp=True, .*; got DDP": {"fsdp": None, "fsdp_config": None},
        "cpu_ram_efficient_loading": {"fsdp_config": {"cpu_ram_efficient_loading": True}},
        "cpu_offload": {"fsdp_config": {"cpu_offload": True}},
        "even_batches=False.*; nor with auto_find_batch_size": {
            "accelerator_config": {"even_batches": False},
            "auto_find_batch_size": True,
        },
        "use_liger_kernel": {"use_liger_kernel": True},
        "fp16 mixed precision": {"bf16": False, "fp16": True},
        "parallelism_config's cp_size": {"parallelism_config": ParallelismConfig(cp_size=2)},
    }
    if transformers.__version__.startswith("5.17"):
        refused["got FSDP1"] = {"fsdp_config": {"version": 1, "sync_module_states": False}}
    for message, options in refused.items():
        with pytest.raises(ValueError, match=message):
            trainer_with(options, model)
    with pytest.raises(ValueError, match="weights in float16"):
        trainer_with({}, opened(dtype=torch.float16))
    with as_under_torchrun(), pytest.raises(ValueError, match="model_init; pass the model"):
        transformers.Trainer(args=trainers.arguments(folder, **FSDP), model_init=lambda: model)
    assert not any(isinstance(each, FSDPModule) for each in model.modules())

    with (
        mock.patch("accelerate.__version__", "1.15.2"),
        pytest.raises(RuntimeError, match=r"accelerate 1\.16"),
    ):
        trainer_with({}, model)
    with mock.patch("accelerate.__version__", "2.0.0"), pytest.warns(match="tested with accelerate 1.16"):
        trainer = trainer_with({"ddp_timeout": 77}, model)

    with pytest.raises(ValueError, match="expert_parallel must divide the 2 ranks; got 4"):
        load(path, expert_parallel=4)
    with pytest.raises(ValueError, match="2 ranks must divide the 3 experts"):
        opened(num_experts=3)
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}
    with mock.patch.dict("os.environ", environment), pytest.raises(ValueError, match="cpu_ram_efficient"):
        opened()

    trainer = trainer_with({}, model := opened(capacity=4))
    with as_under_torchrun(), pytest.raises(ng.comm.CommError, match="capacity"):
        trainer.train()
    assert trainer.state.global_step == 0
    ng.comm.reset(group)


@on_ranks
def test_what_cannot_be_honoured_is_refused_on_every_rank(models, trainer_ranks, tmp_path):
    trainer_ranks(2).run(refuse_settings, [()] * 2, path=models["qwen"], folder=str(tmp_path))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"expert_parallel": 2}, RuntimeError, "run the script under torchrun"),
        ({"expert_parallel": True}, TypeError, "expert_parallel, unless it is a DeviceMesh, must be"),
        ({"expert_parallel": 2, "device_map": "auto"}, TypeError, "no device_map with expert_parallel"),
        ({"capacity": 8}, TypeError, "capacity only with expert_parallel"),
    ],
)
def test_bad_arguments_of_load(options, error, message, models):
    with pytest.raises(error, match=message):
        load(models["qwen"], **options)
