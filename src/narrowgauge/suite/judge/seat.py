"""One rank's place among the others."""

import os
import socket
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge.suite.judge.messages import Meeting, Status, Step, Topology


class Seat:
    def __init__(self, rank: int, ranks: int, placement: Topology, folder: Path, pipe: Connection) -> None:
        self.rank, self.ranks, self.placement = rank, ranks, placement
        self._folder, self._pipe = folder, pipe
        self.step = Step("its start", Status.SETUP_FAILED)
        index = rank if placement == Topology.OWN_GPUS else 0
        self.device = torch.device("cpu") if placement == Topology.CPU else torch.device("cuda", index)
        self._group: dist.ProcessGroup | None = None
        self._set_environment()

    @property
    def has_lost_group(self) -> bool:
        return self._group is not None and dist.group.WORLD is not self._group

    def begin(self, name: str, blame: Status = Status.RAISED) -> None:
        """Starts the deadline anew."""
        self.step = Step(name, blame)
        self._pipe.send(self.step)

    def meet(self, value: Any = None) -> list[Any]:
        """Through the supervisor, so that it neither disturbs nor relies on the solution's process group."""
        self._pipe.send(Meeting(value))
        return self._pipe.recv()

    def join_group(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            self._start_group()
        # Held, so that destroying it closes no connection, and no peer fails first.
        self._group = dist.group.WORLD

    def _start_group(self) -> None:
        # NCCL refuses ranks that share a GPU.
        is_nccl = self.placement == Topology.OWN_GPUS
        dist.init_process_group(
            "nccl" if is_nccl else "gloo",
            store=dist.FileStore(str(self._folder / "store"), self.ranks),
            rank=self.rank,
            world_size=self.ranks,
            device_id=self.device if is_nccl else None,
        )

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _set_environment(self) -> None:
        is_shared = self.placement == Topology.SHARED_GPU
        os.environ |= {
            "RANK": str(self.rank),
            # Files use it to choose their GPU.
            "LOCAL_RANK": "0" if is_shared else str(self.rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_WORLD_SIZE": str(self.ranks),
            # What a killed rank leaves there goes with the folder.
            "TMPDIR": str(self._folder),
        }
        tempfile.tempdir = None
        for _, name in socket.if_nameindex():
            if name in ("lo", "lo0"):
                os.environ |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
        if is_shared:
            # A GPU has only so many queues for all its processes.
            os.environ |= {
                "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
                "CUDA_DEVICE_MAX_CONNECTIONS": "2",
            }
        if self.ranks == 1:
            # There is nobody to multicast to, and setting it up can fail.
            os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
        torch.set_num_threads(1)
