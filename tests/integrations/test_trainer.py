"""transformers' Trainer on our experts, and `MuonFactory`."""

import peft
import pytest
import torch
from torch.distributed.tensor import DTensor

import narrowgauge as ng
from narrowgauge.integrations.transformers import MuonFactory
from support import trainers
from support.compare import assert_all_same, assert_near
from support.paths import watching_paths
from support.trainers import STEPS, arguments, losses

HAS_GPU = torch.cuda.is_available()
# Full fine-tuning, and adapters on ordinary and on frozen experts.
MODELS = {"full": {"adapted": False}, "lora": {}, "frozen": {"frozen": "fp8"}}


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def trainer_of(kind, folder, *, muon=False, stock=False, **options):
    if kind in ("SFT", "DPO"):
        return trainers.trl_trainer(kind, trainers.model("fp8", adapted=False), folder, **options)
    args = arguments(folder, **options)
    optimizer = (MuonFactory, {"args": args}) if muon else None
    model = trainers.model(**MODELS[kind], stock=stock)
    return trainers.trainer(model, args, optimizer_cls_and_kwargs=optimizer)


@pytest.mark.parametrize("kind", MODELS)
def test_losses_follow_stock_with_checkpointing_and_accumulation(kind, tmp_path):
    wanted = losses(trainer_of(kind, tmp_path, stock=True, save_strategy="no"))
    assert wanted[-1] < wanted[0] - 0.1
    for is_reentrant in (False, True):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_strategy": "no"}
        options["gradient_checkpointing_kwargs"] = {"use_reentrant": is_reentrant}
        with watching_paths() as paths:
            got = losses(trainer_of(kind, tmp_path, gradient_checkpointing=True, **options))
        assert paths == ["fused"] * 4 * STEPS
        assert got == pytest.approx(wanted, rel=0.005)


@pytest.mark.parametrize("muon", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_resumed_run_ends_with_the_same_weights(kind, muon, tmp_path):
    whole, resumed = (trainer_of(kind, tmp_path / name, muon=muon, bf16=True) for name in ("a", "b"))
    wanted = losses(whole)
    if kind == "full":
        # As the manual advises: Trainer cannot read back the names that it saves Qwen3's experts under.
        saved = type(whole.model).from_pretrained(tmp_path / "a" / f"checkpoint-{STEPS // 2}")
        resumed.model.load_state_dict(saved.state_dict())
    assert losses(resumed, tmp_path / "a") == wanted
    assert_all_same(trained(resumed.model), trained(whole.model))


def test_a_saved_adapter_generates_in_stock_peft(tmp_path):
    trainer = trainer_of("frozen", tmp_path, save_strategy="no")
    trainer.train()
    trainer.save_model()
    ours = trainer.model.eval()
    stock = peft.PeftModel.from_pretrained(trainers.model("fp8", adapted=False, stock=True), tmp_path)
    prompt = torch.tensor([[*b"12 and"]], device=ours.device)
    with watching_paths() as paths:
        output = ours.generate(
            input_ids=prompt,
            max_new_tokens=3,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
    assert paths == ["fused"] * 3
    wanted = stock.to(ours.device)(input_ids=output.sequences[:, :-1]).logits[:, -3:]
    assert_near(torch.stack(output.logits, 1), wanted, 0.02)


@pytest.mark.parametrize("kind", ["full", "frozen"])
def test_muon_takes_the_settings_and_schedule_of_the_trainer(kind, tmp_path):
    trainer = trainer_of(kind, tmp_path, muon=True, weight_decay=0.03, adam_beta2=0.9, save_strategy="no")
    first, *_, last = losses(trainer)
    assert last < first - 0.05
    optimizer = trainer.optimizer.optimizer
    assert type(optimizer) is ng.optim.Muon
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert list(map(len, (groups, trained(trainer.model)))) == [len(groups)] * 2
    for name, group in groups.items():
        assert (group["initial_lr"], group["lr"]) == (0.01, 0)
        assert group["weight_decay"] == (0 if "norm" in name else 0.03)
        if "_proj" in name or "experts" in name:
            assert (group["algorithm"], group["adjust_lr_fn"]) == ("muon", "match_rms_adamw")
        else:
            assert (group["algorithm"], group["betas"]) == ("adamw", (0.9, 0.9))


def test_muon_needs_a_learning_rate_and_takes_its_own_keywords(tmp_path):
    model = trainers.model()
    with pytest.raises(TypeError, match=r'pass optimizer_cls_and_kwargs=\(MuonFactory, \{"args": args\}\)'):
        trainers.trainer(model, arguments(tmp_path), optimizer_cls_and_kwargs=(MuonFactory, {})).train()
    (group,) = MuonFactory()(model, args=arguments(tmp_path), lr=0.5, momentum=0.8).param_groups
    assert (group["lr"], group["momentum"]) == (0.5, 0.8)


def train_on_two_ranks(group, kind, folder, sharded, muon):
    options = {"per_device_train_batch_size": 2, "muon": muon, "gradient_checkpointing": True}
    options |= {"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {}
    results = []
    # Trainer cannot resume DDP on the CPU: it reads the optimizer's state onto "cpu:0".
    for name, resume in (("a", None), ("b", f"{folder}/a" if sharded or HAS_GPU else None)):
        with trainers.as_under_torchrun():
            trainer = trainer_of(kind, f"{folder}/{name}", **options)
            results.append(losses(trainer, resume))
            trainer.save_model()
        stacks = [weight for weight in trainer.model.parameters() if weight.dim() == 3]
        assert [isinstance(weight, DTensor) for weight in stacks] == [sharded] * 2
    return results


@trainers.on_ranks
@pytest.mark.parametrize(
    ("kind", "sharded", "muon"),
    [
        ("full", True, True),
        ("lora", True, False),
        ("frozen", True, True),
        ("frozen", False, False),
        ("SFT", True, False),
        ("DPO", True, False),
    ],
)
def test_two_ranks_train_and_resume_as_one(kind, sharded, muon, trainer_ranks, tmp_path):
    wanted = losses(trainer := trainer_of(kind, tmp_path / "one", muon=muon, save_strategy="no"))
    options = {"kind": kind, "folder": str(tmp_path), "sharded": sharded, "muon": muon}
    (whole, resumed), _ = trainer_ranks(2).run(train_on_two_ranks, [()] * 2, **options)
    assert whole == resumed == pytest.approx(wanted, rel=0.005)
    if kind != "full":
        base = trainers.model(adapted=False).to(trainer.model.device)
        saved = peft.PeftModel.from_pretrained(base, tmp_path / "b", is_trainable=True)
        assert_near(*(torch.cat([*map(torch.flatten, trained(m))]) for m in (saved, trainer.model)), 0.05)
