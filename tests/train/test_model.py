import copy

import pytest
import torch
from transformers import Qwen3MoeForCausalLM
from transformers.integrations import moe
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from narrowgauge.train.model import balancing_loss, build_model, predict
from narrowgauge.train.optimizer import learning_rate
from narrowgauge.train.settings import Flags
from narrowgauge.train.trainer import Trainer

CPU = torch.device("cpu")


def tiny(**flags):
    return Flags(**flags).with_defaults(on_gpu=False)


def test_a_prediction_sees_only_earlier_bytes():
    model = build_model(tiny(experts="eager"), CPU)
    inputs = torch.arange(32).unsqueeze(0)
    before, _ = predict(model, inputs)
    after, _ = predict(model, inputs.masked_fill(inputs == 20, 200))
    changed = (before - after).abs().amax(dim=-1)[0] > 1e-5
    assert changed.tolist() == [False] * 20 + [True] * 12


def test_the_weights_are_drawn_as_transformers_draws_them_and_no_two_alike():
    models = [build_model(tiny(seed=seed), CPU) for seed in (0, 1)]
    stock = Qwen3MoeForCausalLM(copy.deepcopy(models[0].config))
    torch.testing.assert_close(dict(models[0].named_buffers()), dict(stock.named_buffers()), rtol=0, atol=0)
    for name, theirs in stock.named_parameters():
        ours = models[0].get_parameter(name)
        torch.testing.assert_close(torch.std_mean(ours), torch.std_mean(theirs), rtol=0, atol=4e-3)
    stacks = [w.view(-1, *w.shape[-2:]) for model in models for w in model.parameters() if w.dim() > 1]
    starts = [tuple(matrix[0, :4].tolist()) for stack in stacks for matrix in stack]
    assert len(set(starts)) == len(starts)


def test_the_balancing_loss_is_transformers_own_for_each_layer():
    generator = torch.Generator().manual_seed(0)
    logits = tuple(torch.randn(50, 8, generator=generator) + torch.arange(8) * skew for skew in (0.5, -1))
    expected = sum(load_balancing_loss_func((layer,), 8, 3) for layer in logits) / 3 / len(logits)
    torch.testing.assert_close(balancing_loss(logits, 3), expected)


def test_transformers_experts_multiply_in_bf16_under_autocast(monkeypatch):
    dtypes, original = set(), moe._grouped_mm
    monkeypatch.setattr(moe, "_grouped_mm", lambda x, w, offs: dtypes.add(w.dtype) or original(x, w, offs))
    model = build_model(tiny(experts="grouped_mm"), CPU)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits, _ = predict(model, torch.arange(16).unsqueeze(0))
    logits.square().sum().backward()
    assert dtypes == {torch.bfloat16}
    assert all(weight.grad.dtype == torch.float32 for weight in model.parameters())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_step_changes_every_weight_that_is_not_frozen(freeze):
    trainer = Trainer(tiny(freeze_experts=freeze), CPU)
    before = {name: weight.clone() for name, weight in trainer.state().items()}
    trainer.step(0, torch.arange(64).view(2, 32))
    after = trainer.state()
    for name, weight in before.items():
        assert torch.equal(weight, after[name]) == (freeze and ".experts." in name), name


def test_the_large_preset_has_the_widths_of_qwen3_30b():
    layer = build_model(tiny(preset="large"), torch.device("meta")).model.layers[0]
    assert layer.mlp.experts.gate_up_proj.shape == (128, 2 * 768, 2048)
    assert layer.mlp.gate.top_k == 8
    assert layer.self_attn.q_proj.weight.shape == (32 * 128, 2048)
    assert layer.self_attn.k_proj.weight.shape == (4 * 128, 2048)


@pytest.mark.parametrize("steps", [1, 2, 7, 1000])
def test_the_learning_rate_reaches_its_peak_and_stays_positive(steps):
    settings = tiny(steps=steps)
    rates = [learning_rate(settings, step) / settings.config.learning_rate for step in range(steps)]
    assert max(rates) == 1
    assert 0 < rates[0] <= 10 / steps
    assert 0 < rates[-1] <= 2 / steps
