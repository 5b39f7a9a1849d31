"""Where a group's ranks are, and whether they can map each other's memory from there."""

import os
import socket
from pathlib import Path
from typing import Any

import torch

from narrowgauge.comm.layout import MAX_RANKS
from narrowgauge.comm.symmetric import memory
from narrowgauge.runtime.compat.distributed import nvlinks

_TRIAL_BYTES = 2**21


def locate_rank(device: torch.device) -> dict[str, Any]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    location = {
        "machine": socket.gethostname() + (boot.read_text() if boot.exists() else ""),
        "type": device.type,
    }
    if device.type != "cuda":
        return location
    return location | {
        "uuid": str(torch.cuda.get_device_properties(device).uuid),
        "index": device.index,
        **_links(device),
        "may_share": os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1",
    }


def find_obstacle(locations: list[dict[str, Any]]) -> str | None:
    """Why ranks at these locations cannot map each other. Every rank has the same list, so all agree."""
    if len(locations) > MAX_RANKS:
        return f"the group has more than {MAX_RANKS} ranks"
    if len({(location["machine"], location["type"]) for location in locations}) > 1:
        return "the ranks are on different machines"
    if locations[0]["type"] != "cuda":
        return None
    shares_index = len({location["index"] for location in locations}) < len(locations)
    if shares_index and not all(location["may_share"] for location in locations):
        return "two ranks have the same device index, which torch's symmetric memory refuses"
    # Atomics do not cross PCIe.
    if any(other["uuid"] not in location["linked"] for location in locations for other in locations):
        unknown = next(filter(None, (location.get("links_unknown") for location in locations)), None)
        return f"NVLink cannot be detected: {unknown}" if unknown else "the GPUs are not all joined by NVLink"
    return None


def find_obstacle_here(devices: list[torch.device]) -> str | None:
    """Why a rank on each of these GPUs would not get symmetric memory. Each one's part is tried alone."""
    if (obstacle := find_obstacle([*map(locate_rank, devices)])) is not None:
        return obstacle
    for device in devices:
        try:
            memory.allocate(_TRIAL_BYTES, device, rank=0, ranks=1, gather=lambda _, value: [value])
        except MemoryError as error:
            return f"on {device}, {error}"
    return None


def _links(device: torch.device) -> dict[str, Any]:
    """The GPUs that this one reaches, itself included, and why they could not be found out, if so."""
    links, problem = [0] * torch.cuda.device_count(), None
    if len(links) > 1:
        try:
            links = nvlinks(device)
        except RuntimeError as error:
            # It needs NVML, which a container may lack.
            problem = str(error).partition("\n")[0]
    reached = {device.index, *(index for index, count in enumerate(links) if count)}
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in sorted(reached)]
    return {"linked": uuids, "links_unknown": problem}
