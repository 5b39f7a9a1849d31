"""What a rank's worker can be asked to do. Each step returns a note for the report, or raises."""

import contextlib
import datetime
import os
import socket
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge import comm
from narrowgauge.core.backend import backend, choose_backend, fastest_backend
from narrowgauge.core.environment import device_name, versions
from narrowgauge.doctor import checks

# Our collectives give up after this part of a step's time. They can say which rank they waited for.
COMM_SHARE = 1 / 3


class Unavailable(Exception):
    """This rank cannot have the transport, which is no failure."""


class Steps:
    def __init__(self, open_store: Callable[[], dist.Store], timeout: float) -> None:
        self._open_store, self._timeout = open_store, timeout
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._local_rank = int(os.environ["LOCAL_RANK"])
        self._setting: checks.Setting | None = None
        self._backend: str | None = None

    def find_device(self) -> str:
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", self._local_rank % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
        found = versions()
        libraries = [f"{name} {found[name]}" for name in ("narrowgauge", "torch", "triton") if name in found]
        hardware = f"{device_name(self._device)} of {socket.gethostname()}"
        return ", ".join([hardware, f"{choose_backend(self._device)} back end", *libraries])

    def join(self) -> str:
        # NCCL refuses ranks that share a GPU.
        may_share = os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") == "1"
        is_shared = may_share and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count()
        library = "nccl" if self._device.type == "cuda" and not is_shared else "gloo"
        # Later than the supervisor's deadline, which also says where each rank was.
        timeout = datetime.timedelta(seconds=2 * self._timeout)
        dist.init_process_group(
            library, store=self._open_store(), rank=self._rank, world_size=self._size, timeout=timeout
        )
        checks.check_torch_distributed(self._setting_for(dist.group.WORLD))
        return f"on {library}"

    def use_symmetric_memory(self) -> str:
        """Among the ranks of each node."""
        self._setting, self._backend = None, None
        group = self._group_of_node()
        if group.size() == 1:
            raise Unavailable("the node has only one rank")
        setting = self._setting_for(group)
        if (obstacle := self._find_obstacle(group)) is not None:
            raise Unavailable(obstacle)
        self._setting = setting
        return f"among the node's {group.size()} ranks"

    def use_distributed(self, *, may_be_symmetric: bool) -> str:
        """Among all ranks. If they might choose symmetric memory, the reference back end prevents it."""
        is_one_node = int(os.environ.get("LOCAL_WORLD_SIZE", self._size)) == self._size
        self._setting = self._setting_for(dist.group.WORLD)
        self._backend = "reference" if may_be_symmetric and is_one_node else None
        if self._backend is not None:
            return f"among all {self._size} ranks, forced by the reference back end"
        if self._find_obstacle(dist.group.WORLD) is None:
            raise RuntimeError("the ranks got symmetric memory, which they could not get before")
        return f"among all {self._size} ranks, as they choose by themselves"

    def check(self, name: str) -> str:
        if self._setting is None:
            raise Unavailable("no symmetric memory")
        with backend(self._backend) if self._backend else contextlib.nullcontext():
            checks.run_check(checks.CHECKS[name], self._setting)
        return ""

    def _setting_for(self, group: Any) -> checks.Setting:
        comm.configure(group, timeout=COMM_SHARE * self._timeout)
        return checks.Setting(
            group, self._device, checks.ON_GPU if self._device.type == "cuda" else checks.ON_CPU
        )

    def _group_of_node(self) -> Any:
        firsts: list[Any] = [None] * self._size
        dist.all_gather_object(firsts, self._rank - self._local_rank)
        nodes = [[rank for rank in range(self._size) if firsts[rank] == first] for first in sorted({*firsts})]
        return dist.group.WORLD if len(nodes) == 1 else dist.new_subgroups_by_enumeration(nodes)[0]

    def _find_obstacle(self, group: Any) -> str | None:
        """Let the group choose its transport as in any program. Returns why it is not symmetric memory."""
        if choose_backend(self._device) == "reference":
            return fastest_backend(self._device).reason
        with warnings.catch_warnings(record=True, action="always") as caught:
            x = comm.empty(1, device=self._device, group=group)
        with contextlib.suppress(RuntimeError):
            comm.peers(x, group=group)
            return None
        # Only the group's first rank is told why, and only once.
        told = [str(warning.message).partition("kernels, because ")[2] for warning in caught or []]
        reason = [next(filter(None, told), "the group chose torch.distributed")]
        dist.broadcast_object_list(reason, group=group, group_src=0)
        return reason[0]
