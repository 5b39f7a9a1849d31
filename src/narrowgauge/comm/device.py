"""Barriers and signals between ranks, for use inside Triton kernels. No wait outlasts the group's timeout.

A block opens its channel, passes it through `barrier` and `wait`, and closes it. Block b pairs only with
block b of the other ranks, and all of a block's threads must make the same calls.
"""

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels
from narrowgauge.comm.kernels.channels import Channel

__all__ = ["barrier", "close_channel", "on_rank", "open_channel", "signal", "wait"]


@triton.jit
def open_channel(state: tl.tensor, tag: tl.tensor = 0) -> Channel:
    """`state` is from `ng.comm.peers`. At each barrier, ranks must have the same `tag`, below 2^37.

    The channel's `rank` and `size` are the group's.
    """
    return channels.begin(state, tl.cast(tag, tl.int64) & channels.HASH_MASK)


@triton.jit
def barrier(channel: Channel) -> Channel:
    """Whatever any rank's block wrote before it, every rank's block can read after it."""
    return channels.barrier(channel)


@triton.jit
def signal(channel: Channel, rank: tl.tensor) -> None:
    """Release this block's earlier writes to one rank, without waiting. Signals are counted."""
    channels.signal(channel, rank)


@triton.jit
def wait(channel: Channel, rank: tl.tensor) -> Channel:
    """Take the next signal from `rank`, and acquire what its block wrote before that."""
    return channels.wait(channel, rank)


@triton.jit
def close_channel(channel: Channel) -> tl.tensor:
    """False after a fault. Then waits have ended early, and the kernel should fill its results with NaN."""
    return channels.end(channel)


@triton.jit
def on_rank(pointer: tl.tensor, offsets: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Translate a pointer into a symmetric tensor to `rank`'s copy. `offsets` is from `ng.comm.peers`."""
    return channels.on_rank(pointer, offsets, rank)
