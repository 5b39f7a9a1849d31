"""Whole training steps as Trainer takes them: autocast, checkpointing and fused AdamW."""

import functools
import gc
import math
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.bench.finetune.adapting import clock, with_adapters
from narrowgauge.bench.finetune.checkpoints import GPT_OSS_20B, GPT_OSS_120B, QWEN3_30B, Model, Weights
from narrowgauge.core.errors import UserError
from narrowgauge.integrations.transformers import enable, load

# TRL's default length. Timed batches are up to an eighth shorter or longer.
SEQUENCE = 1024
_WARM_UPS, _LAYERS_DROPPED = 2, 4
# Some tokens take other experts once attention runs in FP8. A wrong layout is 100% off.
_LOGITS_TOLERANCE = 0.3


class Case(NamedTuple):
    model: Model
    format: str
    rank: int
    on_attention: bool
    peak_tokens: int  # of the steps that all layers take
    timed_tokens: tuple[int, ...] = ()  # rising
    attention: str | None = None  # on both sides; by default transformers chooses


CASES = {
    "qwen3-fp8": Case(QWEN3_30B, "fp8_128x128", 8, True, 4096, (4096, 16384)),
    "qwen3-nvfp4": Case(QWEN3_30B, "nvfp4", 8, True, 4096),
    "gpt-oss-20b": Case(GPT_OSS_20B, "mxfp4", 8, True, 4096, (16384,)),
    # By default its attention is eager, and takes more of a step than its experts.
    "gpt-oss-20b-flex": Case(GPT_OSS_20B, "mxfp4", 8, True, 4096, (16384,), "flex_attention"),
    "gpt-oss-120b": Case(GPT_OSS_120B, "mxfp4", 4, False, 2048),
}


class Timing(NamedTuple):
    tokens: int
    layers: int
    milliseconds: float
    peak_bytes: int


class Result(NamedTuple):
    case: str
    load_seconds: float
    whole: Timing
    reserved_bytes: int  # the most, during loading and the whole model's steps
    baseline: list[Timing]
    ours: list[Timing]


def measure(name: str, device: torch.device, rounds: int, folder: Path | None) -> Result:
    """The two models do not fit together, so the baseline runs first."""
    case = CASES[name]
    weights = Weights.draw(case.model, case.format, device, decodes=bool(case.timed_tokens))
    baseline, wanted = _time_baseline(case, weights, device, rounds) if case.timed_tokens else ([], None)
    _start_afresh(device)
    with weights.written(case.model.layers, folder) as path:
        start = time.perf_counter()
        model = load(path, device_map=device)
        load_seconds = time.perf_counter() - start
    trainer = _Trainer(model, case)
    enable(trainer.adapted)
    if wanted is not None:
        error = float(((trainer.first_logits() - wanted).norm(dim=1) / wanted.norm(dim=1)).median())
        if not error <= _LOGITS_TOLERANCE:
            raise UserError(f"{name}: the logits are {error:.0%} from transformers', so it is not timed")
    # As one sequence, which needs the most memory.
    whole = trainer.time(case.peak_tokens, case.model.layers, [(1, case.peak_tokens)] * (_WARM_UPS + 1))
    reserved = torch.cuda.max_memory_reserved() if device.type == "cuda" else 0
    ours = [trainer.time(each.tokens, each.layers, _batches(each.tokens, rounds)) for each in baseline]
    return Result(name, load_seconds, whole, reserved, baseline, ours)


def _time_baseline(
    case: Case, weights: Weights, device: torch.device, rounds: int
) -> tuple[list[Timing], Tensor]:
    """With as many layers as fit, to the nearest four."""
    _start_afresh(device)
    timings, layers = [], case.model.layers
    trainer = _Trainer(weights.expanded(layers, device), case)
    logits = trainer.first_logits()
    for tokens in case.timed_tokens:
        while True:
            try:
                timings.append(trainer.time(tokens, layers, _batches(tokens, rounds)))
                break
            except torch.OutOfMemoryError:
                if (layers := layers - _LAYERS_DROPPED) < 1:
                    raise
    return timings, logits


def _batches(tokens: int, rounds: int) -> list[tuple[int, int]]:
    """The longest comes first. The timed ones are new lengths, in pairs whose mean is the nominal one."""
    spread = SEQUENCE // 8
    changes = random.Random(0).choices(range(1, spread), k=math.ceil(rounds / 2))
    lengths = [spread, 1 - spread, *(sign * change for change in changes for sign in (1, -1))]
    return [(tokens // SEQUENCE, SEQUENCE + change) for change in lengths]


def _start_afresh(device: torch.device) -> None:
    """Weights that landed in the cached blocks of an earlier model's logits would pin those for good."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


class _Trainer:
    def __init__(self, model: Any, case: Case) -> None:
        if case.attention is not None:
            model.set_attn_implementation(case.attention)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        self.adapted = with_adapters(model, case.rank, on_attention=case.on_attention).train()
        self._decoder, self._device, self._vocabulary = model.model, model.device, model.config.vocab_size

    @torch.no_grad()
    def first_logits(self) -> Tensor:
        """With the first layer alone."""
        layers, self._decoder.layers = self._decoder.layers, self._decoder.layers[:1]
        logits = self.adapted(self._draw(1, SEQUENCE // 8), use_cache=False).logits
        self._decoder.layers = layers
        return logits[0].float()

    def time(self, tokens: int, layers: int, batches: list[tuple[int, int]]) -> Timing:
        """Later layers are dropped for good."""
        is_gpu = self._device.type == "cuda"
        self.adapted.zero_grad()
        if layers < len(self._decoder.layers):
            self._decoder.layers = self._decoder.layers[:layers]
            _start_afresh(self._device)
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        trained = [each for each in self.adapted.parameters() if each.requires_grad]
        optimizer, losses = torch.optim.AdamW(trained, lr=1e-5, fused=True), []

        def step(ids: Tensor) -> None:
            with torch.autocast(self._device.type, torch.bfloat16):
                loss = self.adapted(ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        steps = [functools.partial(step, self._draw(*batch)) for batch in batches]
        clock(steps[:_WARM_UPS], self._device)
        milliseconds = clock(steps[_WARM_UPS:], self._device)
        if not torch.stack(losses).isfinite().all():
            raise UserError(f"the losses are {torch.stack(losses).tolist()}, so the time does not count")
        return Timing(tokens, layers, milliseconds, torch.cuda.max_memory_allocated() if is_gpu else 0)

    def _draw(self, sequences: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        return torch.randint(self._vocabulary, (sequences, length), generator=generator).to(self._device)
