"""The control plane: host-side all-gathers with a deadline, which never touch the devices."""

import datetime
import itertools
import json
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge.comm import faults
from narrowgauge.comm.calls import HASH_BITS, Operation, describe

# How long ranks that noticed a failure get to say that they are there.
_GRACE_SECONDS = 2.0
# gloo rounds a timeout down to this.
_TICK_SECONDS = 1e-3
# The ranks have just passed a barrier, so gloo need not wait long for a connection. It tries a few times.
_CONNECT_SECONDS, _CONNECT_TRIES = 20.0, 5
# The purpose of every all-gather that `exchange` makes through the store.
_COLLECTIVE = "a collective on torch.distributed"


class Hosts:
    """After a rank has timed out, every exchange raises the same error until `restart`."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._whole_store, self._epochs = store, itertools.count()
        self.restart()

    def restart(self) -> None:
        self.fault: faults.CommError | None = None
        self._store = dist.PrefixStore(str(next(self._epochs)), self._whole_store)
        self._gathers = 0
        self._gloo: Any = None
        self._has_gloo = True

    def gather_objects(self, purpose: str, timeout: float, value: Any = None) -> list[Any]:
        """All-gather a JSON value through the store, which is slow. Ranks must pass the same `purpose`."""
        self.raise_fault()
        self._gathers += 1
        keys = [f"{self._gathers}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps([purpose, value]))
        if absent := self._absent(keys, time.monotonic() + timeout):
            self.fault = faults.missing(absent, timeout)
            raise self.fault
        purposes, values = zip(*map(json.loads, self._store.multi_get(keys)), strict=True)
        if self._gathers > 1:
            self._store.delete_key(f"{self._gathers - 1}/{self.rank}")
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise faults.mismatch(rank, Operation(other), 0, Operation(purposes[0]))
        return list(values)

    def compare(self, tag: int, timeout: float) -> None:
        """Raise unless every rank passes this tag."""
        tags = [words[0] for words in self.exchange([tag], timeout)]
        for rank, other in enumerate(tags):
            if other != tags[0]:
                raise faults.mismatch(rank, describe(other >> HASH_BITS), 0, describe(tags[0] >> HASH_BITS))

    def exchange(self, words: Sequence[int], timeout: float) -> list[list[int]]:
        """All-gather integers through a gloo group of our own, which a timeout may leave unusable."""
        self.raise_fault()
        if self._gloo is None and self._has_gloo:
            self._connect(timeout)
        if self._gloo is None:
            return self.gather_objects(_COLLECTIVE, timeout, [*map(int, words)])
        own, started = torch.tensor(words, dtype=torch.int64, device="cpu"), time.monotonic()
        table = own.new_empty(self.size, len(words))
        try:
            self._gloo.allgather(list(table), own, _seconds(timeout)).wait()
        except RuntimeError as error:
            raise self.blame(error, started, timeout) from error
        return table.tolist()

    def blame(self, error: Exception, started: float, timeout: float) -> faults.CommError:
        """After a failure, name the ranks that do not come to report it too.

        A broken connection cannot mend, so the rest of the timeout is not waited for.
        """
        if time.monotonic() - started > timeout - _TICK_SECONDS:
            self._store.set("expired", "")
        self._store.set(f"present/{self.rank}", "")
        # Closing the connections wakes the ranks that still wait for this one.
        self._gloo = None
        keys = [f"present/{rank}" for rank in range(self.size)]
        absent = self._absent(keys, time.monotonic() + _GRACE_SECONDS)
        is_late = absent and self._store.check(["expired"])
        own = faults.missing(absent, timeout) if is_late else faults.broken(absent, error)
        # The first error is kept, so a rank that arrives too late learns that it was the missing one.
        first_error: Any = self._store.compare_set("error", "", str(own))
        self.fault = faults.CommError(first_error.decode())
        return self.fault

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise faults.CommError(*self.fault.args)

    def _connect(self, timeout: float) -> None:
        """A job on NCCL alone may never have needed host names that lead to the hosts."""
        self.gather_objects(_COLLECTIVE, timeout)
        store, problem = dist.PrefixStore("gloo", self._store), None
        connect_timeout = min(timeout, _CONNECT_SECONDS) + _GRACE_SECONDS
        started = time.monotonic()
        try:
            self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, _seconds(connect_timeout))
        except (RuntimeError, AttributeError) as error:
            problem = [time.monotonic() - started, self.rank, str(error).partition("\n")[0]]
        # A rank that failed at once waits here for those that are still trying to reach it.
        problems = self.gather_objects(_COLLECTIVE, timeout + _CONNECT_TRIES * connect_timeout, problem)
        if any(problems):
            # The later failures follow from the first.
            _, rank, cause = min(filter(None, problems))
            self._gloo, self._has_gloo = None, False
            if self.rank == 0:
                warnings.warn(
                    "the hosts compare each collective through the group's store, which is slow, because "
                    "gloo could not connect them; set GLOO_SOCKET_IFNAME to the network interface that they "
                    f"share. Rank {rank} says: {cause}",
                    stacklevel=1,
                )

    def _absent(self, keys: list[str], deadline: float) -> list[int]:
        pause = 1e-4
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return []


def _seconds(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=seconds)
