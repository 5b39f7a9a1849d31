"""A call's plan: its sizes, which all ranks must share, and the op that works out the rest."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.members import find_member
from narrowgauge.comm.ops import Where, define, locate
from narrowgauge.core.errors import check_integer
from narrowgauge.core.formats import BLOCK, ceil_div, round_up
from narrowgauge.moe.parallel.chunks import chunk_length
from narrowgauge.moe.parallel.distributed.planning import empty_messages, plan_on_hosts
from narrowgauge.moe.routing import Sizes, check_ids, sort_slots
from narrowgauge.runtime.compat.compiler import size_hint
from narrowgauge.runtime.compat.eager import without_modes
from narrowgauge.runtime.plans import planned, refuse
from narrowgauge.runtime.tracing import is_traced

_MAX_CAPACITY, _MAX_SLOTS = 2**28, 256


class DispatchPlan(NamedTuple):
    # The local experts' ends, were they not padded; the dispatcher's own; and with chunks, each one's ends.
    tensors: list[Tensor]
    capacity: int
    where: Where


def check_divides(experts: int, ranks: int) -> None:
    if experts % ranks or experts == 0:
        raise ValueError(
            f"the group's {ranks} ranks must divide the experts, with one or more each; got {experts}"
        )


def describe_call(x: Tensor, how: str | None, *leaves: Tensor) -> str:
    """Ranks that differed in their gradients would part ways only in backward, long after the cause."""
    wanted = "".join(["1" if torch.is_grad_enabled() and leaf.requires_grad else "0" for leaf in leaves])
    return f"{x.dtype} {how} {wanted}"


@torch.compiler.assume_constant_result
def count_chunks(group: str, obstacle: str | None) -> int:
    """The group's setting, unless something keeps this call from following it."""
    chunks = find_member(group).chunks
    if chunks > 1 and obstacle is not None:
        warnings.warn(
            f"a layer with {obstacle} cannot overlap its exchanges, so it runs in one chunk and not in "
            f"the {chunks} of ng.comm.configure",
            stacklevel=1,
        )
    return chunks if obstacle is None else 1


def plan_locally(expert_ids: Tensor, experts: int, backend: str) -> DispatchPlan:
    order, alone = sort_slots(expert_ids, experts), Where(None, 1, backend)  # type: ignore[arg-type]
    return DispatchPlan([order.offs, order.row_of_slot, order.token_of_row], expert_ids.numel(), alone)


def plan_sorted(offs: Tensor, rows: int, backend: str) -> DispatchPlan:
    """Each row is a token of one slot, which stays where it is."""
    row, alone = torch.arange(rows, device=offs.device), Where(None, 1, backend)  # type: ignore[arg-type]
    return DispatchPlan([offs.contiguous(), row[:, None], row], rows, alone)


def plan_dispatch(
    expert_ids: Tensor,
    experts: int,
    group: ProcessGroup,
    capacity: int | None,
    expert_capacity: int | None,
    *,
    about: str,
    shapes: Sequence[int] = (),
    is_padded: bool = False,
    chunks: int = 1,
) -> DispatchPlan:
    """Ranks must agree on `about` and `shapes`.

    With `expert_capacity`, which `is_padded` needs, the ids must have no excess.
    """
    where, (tokens, slots) = locate(group, expert_ids), expert_ids.shape
    check_divides(experts, where.ranks)
    check_integer("with a group, k", slots, 1, _MAX_SLOTS)
    if expert_capacity is not None:
        share = experts * ceil_div(expert_capacity, chunks)
    elif capacity is None:
        share = where.ranks * chunk_length(_max_tokens(where.group, _as_of_now(tokens)), chunks) * slots
    else:
        share = ceil_div(capacity, chunks)
    if chunks > 1:
        share = round_up(share, 4)  # Every chunk's scales are then aligned alike, and take the same kernels.
    if chunks * (share + BLOCK * experts) > _MAX_CAPACITY:
        raise ValueError(
            f"capacity + 128 * E{' * chunks' * (chunks > 1)} must be at most {_MAX_CAPACITY}; "
            f"got {chunks * share} and E = {experts}"
        )
    # A kernel cannot take a NumPy integer.
    experts, share = torch.sym_int(experts), torch.sym_int(share)
    sizes = Sizes(experts, share, expert_capacity is not None, is_padded)
    on_device = _has_kernels(where.group, expert_ids.device, where.backend)
    run = _plan_op if is_traced(expert_ids) else _plan
    tensors = run(expert_ids, *sizes, chunks, about, list(shapes), on_device, *where)
    return DispatchPlan(tensors, chunks * share, where)


def _as_of_now(size: int) -> int:
    """A dynamic size's present value, which a compiled graph does not then depend on."""
    return size_hint(size) if torch.compiler.is_compiling() else size


@torch.compiler.assume_constant_result
def _max_tokens(group: str, tokens: int) -> int:
    """A tracer may ask twice, and must get the same answer."""
    member = find_member(group)
    if member.max_tokens is None:
        member.max_tokens = max(1, *member.agree("a first dispatch without a capacity or max_tokens", tokens))
    return member.max_tokens


@torch.compiler.assume_constant_result
def _has_kernels(group: str, device: torch.device, backend: str) -> bool:
    """A group's first call sets it up, which a tracer or a checkpoint's policy must not see."""
    member = find_member(group)
    if device in member.symmetric:
        return member.kernels(device, backend) is not None
    with without_modes():
        return member.kernels(device, backend) is not None


@planned
def _plan(
    expert_ids: Tensor,
    experts: int,
    capacity: int,  # of one chunk
    is_static: bool,
    is_padded: bool,
    chunks: int,
    about: str,
    shapes: list[int],
    on_device: bool,  # for `_plan_shapes`
    group: str,
    ranks: int,
    backend: str,
) -> list[Tensor]:
    check_ids(expert_ids, experts)
    sizes = Sizes(experts, capacity, is_static, is_padded)
    member, agreed = find_member(group), (sizes, chunks, expert_ids.shape[1], about, *shapes)
    if (transport := member.kernels(expert_ids.device, backend)) is None:
        return _with_totals(*plan_on_hosts(member, expert_ids, sizes, agreed, chunks))
    from narrowgauge.moe.parallel.symmetric.planning import plan_chunks_on_device, plan_on_device

    if chunks == 1:
        return plan_on_device(transport, expert_ids, sizes, agreed)
    refuse("it is in chunks")
    return _with_totals(*plan_chunks_on_device(transport, expert_ids, sizes, agreed, chunks))


def _with_totals(offs: Tensor, *own: Tensor) -> list[Tensor]:
    """`DispatchPlan.tensors`, from ends that may have a row for each chunk."""
    return [offs, *own] if offs.dim() == 1 else [offs.sum(0, dtype=torch.int32), *own, offs]


def _plan_shapes(expert_ids: Tensor, *others: Any) -> list[Tensor]:
    sizes, (chunks, _, _, on_device, _, ranks, _) = Sizes(*others[:4]), others[4:]
    local = sizes.experts // ranks
    offs = expert_ids.new_empty(local if chunks == 1 else (chunks, local), dtype=torch.int32)
    if on_device:
        return _with_totals(offs, offs.new_empty(expert_ids.shape))
    return _with_totals(offs, *empty_messages(expert_ids, sizes, ranks, chunks))


_plan_op = define("plan_dispatch", _plan)
_plan_op.register_fake(_plan_shapes)
