"""A group's settings and faults, symmetric tensors, and what a user's own kernel needs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.members import Member, find_member, resolve_group
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_integer, check_number, check_tensor
from narrowgauge.core.formats import round_up

_MAX_CHUNKS = 16


class Peers(NamedTuple):
    """Arguments for a kernel that uses `narrowgauge.comm.device`."""

    state: Tensor  # for `open_channel`
    offsets: Tensor  # for `on_rank`
    max_blocks: int  # the largest grid, which is flat, and the same on every rank


def configure(
    group: ProcessGroup | None = None,
    *,
    timeout: float | None = None,
    max_sms: int | None = None,
    max_tokens: int | None = None,
    chunks: int | None = None,
) -> None:
    """Change this rank's settings for a group. It does not communicate, and None leaves a setting alone.

    Args:
        timeout: Seconds to wait for a peer; 300 at first.
        max_sms: The most blocks in a kernel that waits for a peer; at first, one for each SM. All ranks must
            give the same.
        max_tokens: The most tokens that any rank brings to an expert-parallel layer, which sets its default
            capacity; at first, the most of the first such call. All ranks must give the same.
        chunks: The parts in which such a layer sends its tokens, so that one travels while another is
            computed; 1 at first. Each has an equal share of the capacity. All ranks must give the same.
    """
    if timeout is not None:
        check_number("timeout", timeout, 0.001, 1e6)
    if max_sms is not None:
        check_integer("max_sms", max_sms, 1)
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 1)
    if chunks is not None:
        check_integer("chunks", chunks, 1, _MAX_CHUNKS)
    member = member_of(group)
    member.configure(timeout and float(timeout), max_sms and int(max_sms))
    member.max_tokens = member.max_tokens if max_tokens is None else int(max_tokens)
    member.chunks = member.chunks if chunks is None else int(chunks)


def check(group: ProcessGroup | None = None) -> None:
    """Wait for the device, and raise `CommError` if the group has had a fault."""
    member_of(group).check()


def reset(group: ProcessGroup | None = None) -> None:
    """Forget a fault, so that the group works again. All ranks must call it."""
    member_of(group).reset()


def empty(
    shape: Sequence[int] | int,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """A tensor in symmetric memory, which peers read in place. All ranks must call it, with the same shape.

    It takes milliseconds, so allocate once. Where ranks cannot map each other, the tensor is an ordinary one.
    `device` defaults to the current GPU, if there is one.
    """
    like = torch.empty(shape, dtype=dtype, device="meta")
    target_device = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    member = member_of(group)
    transport = member.kernels(target_device, choose_backend(target_device))
    member.agree(f"ng.comm.empty of {like.dtype} {tuple(like.shape)}")
    if transport is None:
        return torch.empty_like(like, device=target_device)
    memory = transport.workspace.empty(round_up(max(math.prod(like.shape) * like.itemsize, 1), 512))
    # Not a view, so that it can become a parameter or a leaf.
    return memory.new_empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, like.stride())


def peers(x: Tensor, *, group: ProcessGroup | None = None) -> Peers:
    """For a kernel that reads or writes `x`, from `ng.comm.empty`, on peers. Call it for each launch."""
    check_tensor("x", x, None)
    transport = member_of(group).kernels(x.device, choose_backend(x.device))
    if transport is None:
        raise RuntimeError(
            "a kernel needs ranks that map each other's memory; this group uses torch.distributed"
        )
    allocation, _ = transport.workspace.find(x)
    if allocation is None:
        raise ValueError("x must come from ng.comm.empty, with this group; got an ordinary tensor")
    transport.workspace.enter()
    return Peers(transport.workspace.state, allocation.offsets, transport.workspace.blocks)


def member_of(group: ProcessGroup | None) -> Member:
    return find_member(resolve_group(group).group_name)
