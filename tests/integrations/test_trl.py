"""TRL's SFT and DPO trainers on our experts, against the same runs on transformers' own."""

import pytest

from support import trainers
from support.paths import watching_paths
from support.trainers import SENTENCES, STEPS, losses

ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("frozen", [None, "fp8"])
def test_sft_with_packing_follows_stock_and_resumes(frozen, tmp_path):
    def sft(name, stock=False):
        model = trainers.model(frozen, adapted=False, stock=stock)
        return trainers.trl_trainer(
            "SFT", model, tmp_path / name, packing=True, max_length=64, **ACCUMULATING
        )

    trainer = sft("ours")
    assert len(trainer.train_dataset) < len(SENTENCES)
    with watching_paths() as paths:
        got = losses(trainer)
    # TRL checkpoints by default.
    assert paths == ["fused"] * 4 * STEPS
    assert got[-1] < got[0] - 0.1
    assert got == pytest.approx(losses(sft("stock", stock=True)), rel=0.005)
    assert got == losses(sft("resumed"), tmp_path / "ours")


@pytest.mark.parametrize(("frozen", "adapted"), [(None, False), ("fp8", False), ("fp8", True)])
def test_dpo_follows_stock_and_resumes(frozen, adapted, tmp_path):
    """Its reference is the model with adapters disabled, or with a second adapter if it came with one."""

    def dpo(name, stock=False):
        model = trainers.model(frozen, adapted=adapted, stock=stock)
        return trainers.trl_trainer("DPO", model, tmp_path / name, **ACCUMULATING)

    with watching_paths() as paths:
        got = losses(trainer := dpo("ours"))
    assert set(paths) == {"fused"}
    assert trainer.state.log_history[0]["rewards/chosen"] == 0
    assert got[-1] < got[0] - 0.1
    assert got == pytest.approx(losses(dpo("stock", stock=True)), rel=0.03)
    # transformers 5.17 restores only the second adapter, with any experts.
    if not adapted:
        assert got == losses(dpo("resumed"), tmp_path / "ours")
