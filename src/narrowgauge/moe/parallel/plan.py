"""A call's plan: its sizes, which all ranks must share, and the op that works out the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.comm.members import find_member
from narrowgauge.comm.ops import Where, define, locate
from narrowgauge.core.errors import check_integer
from narrowgauge.core.formats import BLOCK
from narrowgauge.moe.parallel.distributed.planning import empty_messages, plan_on_hosts
from narrowgauge.moe.routing import Sizes, check_ids, sort_slots
from narrowgauge.runtime.compat.compiler import size_hint
from narrowgauge.runtime.compat.eager import without_modes
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import is_traced

_MAX_CAPACITY, _MAX_SLOTS = 2**28, 256


class DispatchPlan(NamedTuple):
    tensors: list[Tensor]  # the local experts' ends, were they not padded; then the dispatcher's own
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
    group: Any,
    capacity: int | None,
    expert_capacity: int | None,
    *,
    about: str,
    shapes: Sequence[int] = (),
    is_padded: bool = False,
) -> DispatchPlan:
    """Ranks must agree on `about` and `shapes`.

    With `expert_capacity`, which `is_padded` needs, the ids must have no excess.
    """
    where, (tokens, slots) = locate(group, expert_ids), expert_ids.shape
    check_divides(experts, where.ranks)
    check_integer("with a group, k", slots, 1, _MAX_SLOTS)
    if expert_capacity is not None:
        capacity = experts * expert_capacity
    elif capacity is None:
        capacity = where.ranks * _max_tokens(where.group, _as_of_now(tokens)) * slots
    if capacity + BLOCK * experts > _MAX_CAPACITY:
        raise ValueError(
            f"capacity + 128 * E must be at most {_MAX_CAPACITY}; got {capacity} and E = {experts}"
        )
    # A kernel cannot take a NumPy integer.
    experts, capacity = torch.sym_int(experts), torch.sym_int(capacity)
    sizes = Sizes(experts, capacity, expert_capacity is not None, is_padded)
    on_device = _has_kernels(where.group, expert_ids.device, where.backend)
    run = _plan_op if is_traced(expert_ids) else _plan
    return DispatchPlan(run(expert_ids, *sizes, about, list(shapes), on_device, *where), capacity, where)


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
    capacity: int,
    is_static: bool,
    is_padded: bool,
    about: str,
    shapes: list[int],
    on_device: bool,  # for `_plan_shapes`
    group: str,
    ranks: int,
    backend: str,
) -> list[Tensor]:
    check_ids(expert_ids, experts)
    sizes = Sizes(experts, capacity, is_static, is_padded)
    member, agreed = find_member(group), (sizes, expert_ids.shape[1], about, *shapes)
    if (transport := member.kernels(expert_ids.device, backend)) is None:
        return plan_on_hosts(member, expert_ids, sizes, agreed)
    from narrowgauge.moe.parallel.symmetric.planning import plan_on_device

    return plan_on_device(transport, expert_ids, sizes, agreed)


def _plan_shapes(expert_ids: Tensor, *others: Any) -> list[Tensor]:
    sizes, (_, _, on_device, _, ranks, _) = Sizes(*others[:4]), others[4:]
    offs = expert_ids.new_empty(sizes.experts // ranks, dtype=torch.int32)
    if on_device:
        return [offs, offs.new_empty(expert_ids.shape)]
    return [offs, *empty_messages(expert_ids, sizes, ranks)]


_plan_op = define("plan_dispatch", _plan)
_plan_op.register_fake(_plan_shapes)
