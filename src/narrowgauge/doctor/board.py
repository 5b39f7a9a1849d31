"""How the ranks' supervisors hear from each other: through torchrun's store, which needs no GPU or gloo."""

import contextlib
import datetime
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from narrowgauge.core.errors import UserError

# However short the checks' deadline, a busy store gets this long to answer.
_LEAST_SECONDS = 30.0


def open_store(prefix: str, timeout: float, *, may_host: bool = False) -> dist.Store:
    """Unlike torch's rendezvous, it does not wait for the other ranks."""
    hosts = may_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=hosts,
        timeout=datetime.timedelta(seconds=timeout),
        wait_for_workers=False,
    )
    # torchrun may keep its store when it restarts the ranks.
    return dist.PrefixStore(f"doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{prefix}", store)


class Board:
    """Each rank posts one JSON value under a topic. No method waits for another rank."""

    def __init__(self, timeout: float) -> None:
        try:
            self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            self._timeout = max(timeout, _LEAST_SECONDS)
            with self._using_store():
                self._store = open_store("board", self._timeout, may_host=self.rank == 0)
        except (KeyError, ValueError) as error:
            raise UserError(f"cannot meet the other ranks; start them all with torchrun: {error}") from None

    def post(self, topic: str, value: object) -> None:
        with self._using_store():
            self._store.set(f"{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, *, partly: bool = False) -> dict[int, Any]:
        """By rank. Empty until all have posted, unless `partly`."""
        keys = {rank: f"{topic}/{rank}" for rank in range(self.size)}
        with self._using_store():
            if not self._store.check([*keys.values()]):
                keys = {rank: key for rank, key in keys.items() if partly and self._store.check([key])}
            values = self._store.multi_get([*keys.values()]) if keys else []
        return dict(zip(keys, map(json.loads, values), strict=True))

    def raise_flag(self, topic: str) -> None:
        with self._using_store():
            self._store.set(topic, "")

    def is_flagged(self, topic: str) -> bool:
        with self._using_store():
            return self._store.check([topic])

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        """A store whose host has frozen can block a call beyond the store's own timeout."""
        problem = f"rank {self.rank} cannot reach torchrun's store at {os.environ['MASTER_ADDR']}"

        def give_up() -> None:
            print(f"error: {problem}: no answer within {self._timeout:g} s", file=sys.stderr, flush=True)
            os._exit(1)

        watchdog = threading.Timer(self._timeout, give_up)
        watchdog.start()
        try:
            yield
        except dist.DistError as error:
            raise UserError(f"{problem}: {str(error).splitlines()[0]}") from None
        finally:
            watchdog.cancel()
            watchdog.join()
