"""One MoE block under PEFT, forward and backward, beside transformers' default experts."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.finetune.adapting import SCALING, alternate, with_adapters
from narrowgauge.bench.finetune.checkpoints import QWEN3_30B, Weights
from narrowgauge.bench.moe.families import loop_over_experts
from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import enable, load
from narrowgauge.moe import Activation

BASELINE = "transformers, bf16"
MODEL, RANK, TOKENS, CALLS = QWEN3_30B, 16, (1024, 4096, 16384), 10
_TOLERANCE = 0.09


class Row(NamedTuple):
    tokens: int
    experts: str
    milliseconds: float
    speedup: float
    errors: dict[str, float]


def measure(device: torch.device, rounds: int, folder: Path | None) -> list[Row]:
    blocks, rows = dict(_contenders(device, folder)), []
    for tokens in TOKENS:
        x, grad = torch.randn(2, 1, tokens, MODEL.sizes["hidden_size"], device=device).bfloat16()
        errors = {name: _check(name, block, x[0], grad[0]) for name, block in blocks.items()}
        steps = {name: [functools.partial(_step, block, x, grad)] * CALLS for name, block in blocks.items()}
        times = alternate(steps, rounds, device)
        rows += [Row(tokens, name, ms, times[BASELINE] / ms, errors[name]) for name, ms in times.items()]
    return rows


def _contenders(device: torch.device, folder: Path | None) -> Iterator[tuple[str, Any]]:
    weights = Weights.draw(MODEL, "fp8_128x128", device)
    yield BASELINE, _adapted_block(weights.expanded(1, device), switches=False)
    with weights.written(1, folder) as path:
        yield "frozen FP8", _adapted_block(load(path, device_map=device))
        for frozen in ("mxfp4", "nvfp4"):
            yield f"frozen {frozen.upper()}", _adapted_block(load(path, frozen=frozen, device_map=device))
    yield "bf16, cast in every step", _adapted_block(weights.expanded(1, device))


def _adapted_block(model: Any, *, switches: bool = True) -> Any:
    """B starts as zeros, which would leave A without a gradient."""
    adapted = with_adapters(model, RANK, on_attention=False)
    for name, factor in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(factor, std=0.02)
    if switches:
        enable(adapted)
    return model.model.layers[0].mlp


def _step(block: Any, x: Tensor, grad: Tensor) -> None:
    leaves = [x.detach().requires_grad_(), *(each for each in block.parameters() if each.requires_grad)]
    torch.autograd.grad(block(leaves[0]), leaves, grad)


def _check(name: str, block: Any, x: Tensor, grad: Tensor) -> dict[str, float]:
    """Against float64 on the decoded weights, with the adapters merged in."""
    _, routing, ids = block.gate(x)
    leaves, experts = {"x": x.detach().requires_grad_(), "routing": routing.requires_grad_()}, block.experts
    while hasattr(experts, "base_layer"):
        leaves[f"{experts.parameter_name}.A"] = experts.lora_A["default"].weight
        leaves[f"{experts.parameter_name}.B"] = experts.lora_B["default"].weight
        experts = experts.base_layer
    wide = {key: leaf.detach().double().requires_grad_() for key, leaf in leaves.items()}

    def merged(key: str) -> Tensor:
        weight = getattr(experts, key)
        a = wide[f"{key}.A"].unflatten(0, (-1, RANK))
        b = wide[f"{key}.B"].unflatten(1, (RANK, -1)).permute(2, 0, 1)
        return torch.baddbmm(
            (weight.dequantize() if is_frozen(weight) else weight).double(), b, a, alpha=SCALING
        )

    def results(out: Tensor, own: dict[str, Tensor]) -> dict[str, Tensor]:
        gradients = torch.autograd.grad(out, list(own.values()), grad.to(out.dtype))
        return {"out": out.detach(), **dict(zip(own, gradients, strict=True))}

    stacks = merged("gate_up_proj"), merged("down_proj")
    exact = results(loop_over_experts(wide["x"], ids, wide["routing"], *stacks, Activation()), wide)
    return check_errors(name, results(block.experts(leaves["x"], ids, routing), leaves), exact, _TOLERANCE)
