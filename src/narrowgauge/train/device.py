"""Choose the device to train on, and make it give the same bits every run."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.deterministic

from narrowgauge.core.environment import device_name
from narrowgauge.core.errors import UserError


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    if name is None:
        name = "cuda" if _usable_gpus() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if not match:
        raise UserError(f"--device must be cpu, cuda or cuda:N; got {name!r}")
    usable = _usable_gpus()
    own = usable[local_rank % len(usable)] if usable else 0
    index = int(match[1]) if match[1] else own
    if index not in usable:
        choices = ", ".join(["cpu", *(f"cuda:{gpu}" for gpu in usable)])
        raise UserError(f"{name} is not a GPU with bf16 support on this machine; --device can be {choices}")
    return torch.device("cuda", index)


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Make `device` current, with deterministic algorithms: attention's backward needs them to resume."""
    flags: Any = torch.utils.deterministic
    was_deterministic, was_filling = torch.get_deterministic_debug_mode(), flags.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    # Otherwise every torch.empty costs a pass over its memory.
    flags.fill_uninitialized_memory = False
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            yield
    except torch.OutOfMemoryError:
        raise UserError(f"{device_name(device)} ran out of memory; try a smaller --preset") from None
    finally:
        torch.set_deterministic_debug_mode(was_deterministic)
        flags.fill_uninitialized_memory = was_filling


def _usable_gpus() -> list[int]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [index for index in range(count) if torch.cuda.get_device_capability(index) >= (8, 0)]
