"""What both sides of each comparison share: PEFT's adapters, and the clock."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from narrowgauge.bench.timing import Call, turns

SCALING = 2


def with_adapters(model: Any, rank: int, *, on_attention: bool) -> Any:
    torch.manual_seed(0)
    config = LoraConfig(
        r=rank,
        lora_alpha=SCALING * rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"] if on_attention else [],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    # PEFT would draw the adapters on the host.
    with torch.device(model.device):
        return get_peft_model(model, config)


def clock(calls: Sequence[Call], device: torch.device) -> float:
    """Mean milliseconds from the first call's start until the device has finished the last."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for call in calls:
        call()
    wait()
    return 1e3 * (time.perf_counter() - start) / len(calls)


def alternate(calls: Mapping[str, Sequence[Call]], rounds: int, device: torch.device) -> dict[str, float]:
    """Each contender's median `clock` over the rounds, after one more as a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(times, rounds + 1):
        times[name].append(clock(calls[name], device))
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}
