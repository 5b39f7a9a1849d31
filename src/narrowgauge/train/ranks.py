"""The processes of a run, and how their hosts agree without waiting for their devices."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge.comm.hosts import Hosts
from narrowgauge.core.environment import has_torchrun_peers
from narrowgauge.core.errors import UserError
from narrowgauge.train.failure import failing_together

# Long enough for the slowest rank to write its shards.
_TIMEOUT_SECONDS = 1800.0
_SHARING = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"


@dataclass(frozen=True)
class Ranks:
    """This process among the run's. Every rank must call the same methods in the same order."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    store: dist.Store | None = None
    hosts: Hosts | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value. It is slow, so not for each step."""
        return self.hosts.gather_objects("train", _TIMEOUT_SECONDS, value) if self.hosts else [value]

    def all_reduce_max(self, number: int) -> int:
        return max(self.hosts.exchange([number], _TIMEOUT_SECONDS))[0] if self.hosts else number

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def connect(self, device: torch.device) -> bool:
        """Start torch.distributed. Returns whether some ranks share a GPU."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        # NCCL tells hosts apart by this, so with one for each rank it lets them share a GPU.
        gpu = gpu and gpu + os.environ.get("NCCL_HOSTID", "")
        gpus, allowed = zip(*self.all_gather([gpu, os.environ.get(_SHARING) == "1"]), strict=True)
        is_shared = gpu is not None and len(set(gpus)) < self.size
        if is_shared and not all(allowed):
            raise UserError(
                f"{self.size} ranks need a GPU each; got {len(set(gpus))}. Start fewer, "
                f"give --device cpu, or set {_SHARING}=1 to share"
            )
        # NCCL refuses ranks that share a GPU.
        backend = "gloo" if gpu is None or is_shared else "cpu:gloo,cuda:nccl"
        try:
            dist.init_process_group(backend, store=self.store, rank=self.rank, world_size=self.size)
        except RuntimeError as error:
            raise UserError(
                "the ranks cannot connect; if their host names do not lead to each other, set "
                f"GLOO_SOCKET_IFNAME to the network interface that they share: {str(error).splitlines()[0]}"
            ) from None
        return is_shared


@contextlib.contextmanager
def joining_ranks() -> Iterator[Ranks]:
    """Meet the other processes that torchrun started, if any. An error on one then ends them all."""
    if not has_torchrun_peers():
        yield Ranks()
        return
    try:
        local_rank = int(os.environ["LOCAL_RANK"])
        store, rank, size = next(
            dist.rendezvous("env://", timeout=datetime.timedelta(seconds=_TIMEOUT_SECONDS))
        )
    except (ValueError, dist.DistError) as error:
        raise UserError(f"cannot meet the other ranks; start them all with torchrun: {error}") from None
    # torchrun may keep its store when it restarts the ranks.
    store = dist.PrefixStore(f"train/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    hosts = Hosts(dist.PrefixStore("hosts", store), rank, size)
    ranks = Ranks(rank, size, local_rank, dist.PrefixStore("groups", store), hosts)
    with failing_together(dist.PrefixStore("failure", store), rank):
        yield ranks
        # torchrun ends all ranks once one exits with a status, so none may leave before rank 0 has printed.
        ranks.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()
