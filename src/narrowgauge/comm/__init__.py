"""Collectives that run inside kernels, on symmetric memory where ranks share a machine."""

from narrowgauge.comm.api import all_gather, all_reduce, all_to_all, all_to_all_v, broadcast, reduce_scatter
from narrowgauge.comm.control import check, configure, empty, peers, reset
from narrowgauge.comm.copy_engine import start_all_gather
from narrowgauge.comm.faults import CommError

__all__ = [
    "CommError",
    "all_gather",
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
    "start_all_gather",
]
