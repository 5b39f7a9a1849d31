"""Where a group's ranks are, and whether they can map each other's memory from there."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from narrowgauge.comm.layout import MAX_RANKS


def whereabouts(device: torch.device) -> dict[str, Any]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    place = {
        "machine": socket.gethostname() + (boot.read_text() if boot.exists() else ""),
        "type": device.type,
    }
    if device.type != "cuda":
        return place
    return place | {
        "uuid": str(torch.cuda.get_device_properties(device).uuid),
        "index": device.index,
        "linked": _linked_gpus(device),
        "may_share": os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1",
    }


def find_obstacle(places: list[dict[str, Any]]) -> str | None:
    """Why ranks in these places cannot map each other. Every rank has the same list, so all agree."""
    if len(places) > MAX_RANKS:
        return f"the group has more than {MAX_RANKS} ranks"
    if len({(place["machine"], place["type"]) for place in places}) > 1:
        return "the ranks are on different machines"
    if places[0]["type"] != "cuda":
        return None
    if len({place["index"] for place in places}) < len(places) and not all(p["may_share"] for p in places):
        return "two ranks have the same device index, which torch's symmetric memory refuses"
    # Atomics do not cross PCIe.
    if any(other["uuid"] not in place["linked"] for place in places for other in places):
        return "the GPUs are not all joined by NVLink"
    return None


def _linked_gpus(device: torch.device) -> list[str]:
    links = [0] * torch.cuda.device_count()
    if len(links) > 1:
        detect = c10d._detect_dma_connectivity  # type: ignore[attr-defined]
        # It needs NVML, which a container may lack.
        with contextlib.suppress(RuntimeError):
            links = detect(torch.autograd.DeviceType.CUDA, "nvlink").matrix[device.index]
    reached = {device.index, *(index for index, count in enumerate(links) if count)}
    return [str(torch.cuda.get_device_properties(index).uuid) for index in sorted(reached)]
