"""`generate` at batch 1, by the clock, beside transformers' default experts."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.finetune import layer
from narrowgauge.bench.finetune.adapting import alternate
from narrowgauge.bench.finetune.checkpoints import Weights
from narrowgauge.integrations.transformers import enable, load

LAYERS, NEW_TOKENS = 8, 32


class Row(NamedTuple):
    experts: str
    milliseconds: float  # for each token
    speedup: float


def measure(device: torch.device, rounds: int, folder: Path | None) -> list[Row]:
    weights = Weights.draw(layer.MODEL, "fp8_128x128", device)
    names = (layer.BASELINE, "auto, bf16", "auto, frozen FP8 experts")
    models = {name: weights.expanded(LAYERS, device).eval() for name in names}
    enable(models[names[1]], recipe="auto")
    enable(models[names[2]], recipe="auto", frozen="fp8")
    with weights.written(LAYERS, folder) as path:
        models["auto, FP8 checkpoint"] = load(path, recipe="auto", device_map=device)

    x = torch.randn(1, 1, layer.MODEL.sizes["hidden_size"], device=device).bfloat16()
    with torch.no_grad():
        outs = {name: model.model.layers[0].mlp(x).double() for name, model in models.items()}
    for name, out in outs.items():
        check_errors(name, {"out": out}, {"out": outs[layer.BASELINE]}, 0.09)

    prompt, lengths = (
        torch.arange(8, device=device)[None],
        dict.fromkeys(("min_new_tokens", "max_new_tokens"), NEW_TOKENS),
    )
    calls = {name: [functools.partial(model.generate, prompt, **lengths)] for name, model in models.items()}
    times = {name: ms / NEW_TOKENS for name, ms in alternate(calls, rounds, device).items()}
    return [Row(name, ms, times[layer.BASELINE] / ms) for name, ms in times.items()]
