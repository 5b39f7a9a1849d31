"""This rank's state in each group: its settings, and the transport that all the ranks agreed on."""

import collections
import functools
import os
import warnings
import weakref
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.comm import layout, ordering
from narrowgauge.comm.calls import Call, Ragged
from narrowgauge.comm.distributed import Distributed
from narrowgauge.comm.faults import Pending
from narrowgauge.comm.hosts import Hosts
from narrowgauge.comm.side_stream import SideStream, new_stream
from narrowgauge.comm.symmetric import memory, topology
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.core.backend import multiprocessors
from narrowgauge.runtime import plans
from narrowgauge.runtime.compat.distributed import group_named, remember_group

if TYPE_CHECKING:
    from narrowgauge.comm.symmetric.transport import Symmetric

DEFAULT_TIMEOUT = 300.0
# The interpreter runs blocks one after another, so more would gain nothing.
_CPU_CHANNELS = 2


class Transport(Protocol):
    def dense(self, x: Tensor, call: Call) -> Tensor: ...

    def ragged(self, x: Tensor, splits: Tensor, capacity: int, call: Ragged) -> tuple[Tensor, Tensor]: ...


class Member:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.timeout = DEFAULT_TIMEOUT
        self.max_sms: int | None = None
        self.max_tokens: int | None = None
        self.chunks = 1
        self.pending = Pending()
        self._side_streams: dict[torch.device, Any] = {}
        # Launch plans would keep its workspaces.
        weakref.finalize(self, plans.forget).atexit = False
        # By device, once the ranks have agreed. None where they cannot map each other.
        self.symmetric: dict[torch.device, Symmetric | None] = {}

    def transport(self, device: torch.device, backend: str) -> Transport:
        return self.kernels(device, backend) or Distributed(cast(Process, self))

    def kernels(self, device: torch.device, backend: str) -> "Symmetric | None":
        """The symmetric transport, if it is the one in use."""
        raise NotImplementedError

    def side_stream(self, device: torch.device) -> SideStream:
        """Always on the same stream, since the allocator keeps a pool for each."""
        if device not in self._side_streams:
            self._side_streams[device] = new_stream(device)
        return SideStream(self._side_streams[device], device)

    def workspaces(self) -> list[Workspace]:
        return [transport.workspace for transport in self.symmetric.values() if transport is not None]

    def configure(self, timeout: float | None, max_sms: int | None) -> None:
        self.timeout, self.max_sms = timeout or self.timeout, max_sms or self.max_sms
        for workspace in self.workspaces():
            workspace.configure(self.timeout, self.max_sms)

    def check(self) -> None:
        for workspace in self.workspaces():
            workspace.check()

    def agree(self, purpose: str, value: Any = None) -> list[Any]:
        """A host barrier that raises unless all ranks pass this purpose. Returns their JSON values."""
        return [value]

    def reset(self) -> None:
        raise NotImplementedError


class Process(Member):
    """A member of one of torch.distributed's groups."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        # A store may outlive its group, and even the process, and a name may be used again.
        _incarnations[group.group_name] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"narrowgauge/{attempt}/{_incarnations[group.group_name]}"
        self.hosts = Hosts(dist.PrefixStore(prefix, group.get_group_store()), self.rank, self.size)
        self._name, self._group = group.group_name, weakref.ref(group)
        self.device_types = _device_types(group)

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group()

    def kernels(self, device: torch.device, backend: str) -> "Symmetric | None":
        if backend == "reference":
            return None
        if device not in self.symmetric:
            # The workspace outlives whatever mode the first call is made in.
            with torch.inference_mode(False):
                self.symmetric[device], obstacle = self._connect(device)
            if obstacle is not None and self.rank == 0:
                warnings.warn(
                    f"group {self._name!r} of {self.size} ranks uses torch.distributed instead of "
                    f"narrowgauge's collective kernels, because {obstacle}",
                    stacklevel=1,
                )
        return self.symmetric[device]

    def check(self) -> None:
        self.hosts.raise_fault()
        self.pending.check()
        super().check()

    def reset(self) -> None:
        for workspace in self.workspaces():
            workspace.synchronize()
        self.hosts.restart()
        self.pending.clear()
        self.agree("reset")
        for workspace in self.workspaces():
            workspace.clear()
        self.agree("reset")

    def agree(self, purpose: str, value: Any = None) -> list[Any]:
        return self.hosts.gather_objects(purpose, self.timeout, value)

    def _connect(self, device: torch.device) -> "tuple[Symmetric | None, str | None]":
        """The symmetric transport, or else why there is none."""
        from narrowgauge.comm.symmetric.transport import Symmetric

        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a group's first collective sets it up, so call one before capturing a CUDA graph"
            )
        channels = multiprocessors(device) if device.type == "cuda" else _CPU_CHANNELS
        locations = self.agree("its first collective", topology.locate_rank(device) | {"channels": channels})
        channels = min(layout.MAX_CHANNELS, *(location["channels"] for location in locations))
        if (obstacle := topology.find_obstacle(locations)) is not None:
            return None, obstacle
        gather = functools.partial(Process.agree, weakref.proxy(self))
        allocate = functools.partial(
            memory.allocate, device=device, rank=self.rank, ranks=self.size, gather=gather
        )
        try:
            workspace = Workspace(self.rank, self.size, channels, allocate)
        except MemoryError as error:
            return None, str(error)
        workspace.configure(self.timeout, self.max_sms)
        workspace.clear()
        self.agree("its first collective")
        return Symmetric(workspace), None


def _device_types(group: dist.ProcessGroup) -> list[str] | None:
    """Those that it has a back end for, which torch lists as in "cpu:gloo,cuda:nccl"."""
    try:
        return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    except TypeError:
        # torch has no such list for a group that another library made.
        return None


_incarnations: collections.Counter[str] = collections.Counter()
_processes: weakref.WeakKeyDictionary[dist.ProcessGroup, Process] = weakref.WeakKeyDictionary()
# Ranks that are streams and not processes, by the name of their virtual group.
virtual_members: weakref.WeakValueDictionary[str, Member] = weakref.WeakValueDictionary()


def resolve_group(group: Any) -> Any:
    """Something with a `group_name`, a `rank()` and a `size()`."""
    if torch.compiler.is_compiling():
        ordering.prepare_compiler()
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                "collectives need torch.distributed.init_process_group(); start the ranks with torchrun"
            )
        group = dist.group.WORLD
    if isinstance(group, int):
        raise ValueError(
            "group must be a ProcessGroup that this rank belongs to; got an int, as non-members do"
        )
    if not isinstance(group, dist.ProcessGroup) and not hasattr(group, "is_virtual"):
        raise TypeError(
            f"group must be a ProcessGroup, such as a DeviceMesh's get_group(); got {type(group).__name__}"
        )
    if not torch.compiler.is_compiling():
        remember_group(group)
    return group


def find_member(name: str) -> Member:
    # A destroyed group's name may be given to another, which a launch plan must notice.
    return plans.assume(_refer_to_member, name)()


def _refer_to_member(name: str) -> Any:
    if (member := virtual_members.get(name)) is not None:
        return weakref.ref(member)
    group = group_named(name)
    if (process := _processes.get(group)) is None:
        process = _processes[group] = Process(group)
    return weakref.ref(process)
