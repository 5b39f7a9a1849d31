"""Collectives that run inside kernels, on symmetric memory where ranks share a machine."""

from narrowgauge.comm.api import (
    all_gather,
    all_gather_v,
    all_reduce,
    all_to_all,
    all_to_all_v,
    broadcast,
    reduce_scatter,
    ring_shift,
)
from narrowgauge.comm.control import check, configure, empty, peers, reset
from narrowgauge.comm.copy_engine import start_all_gather
from narrowgauge.comm.faults import CommError

__all__ = [
    "CommError",
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "broadcast",
    "check",
    "configure",
    "empty",
    "peers",
    "reduce_scatter",
    "reset",
    "ring_shift",
    "start_all_gather",
]
