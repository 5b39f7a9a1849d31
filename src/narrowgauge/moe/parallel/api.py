"""`ng.moe.dispatch` and `ng.moe.combine`, for experts of a user's own."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import check_choice, check_device, check_integer, check_shape, check_tensor
from narrowgauge.moe.parallel import ops
from narrowgauge.moe.parallel.plan import Plan, plan_dispatch
from narrowgauge.moe.routing import check_capacities, check_slots, drop_excess


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What reached this rank: a row for each slot that names one of its experts, sorted by expert."""

    rows: Tensor  # (capacity, H); unused rows are zero
    offs: Tensor  # (E / ranks,) int32: where each local expert's rows end, as `grouped_mm` takes them
    expert_ids: Tensor  # (capacity,) int32: each row's local expert, or -1 if it is unused
    expert_weights: Tensor  # (capacity,) float32; unused rows have zero
    dropped: Tensor  # how many of this rank's own slots were beyond `expert_capacity`
    _plan: Plan = field(repr=False)
    _wire: str | None = field(repr=False)


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    num_experts: int,
    *,
    group: Any,
    wire: str | None = "fp8",
    capacity: int | None = None,
    expert_capacity: int | None = None,
) -> Dispatched:
    """Send each token to the ranks that own its experts. Differentiable in `x` and `expert_weights`.

    The arguments are those of `experts`. With `expert_capacity`, every expert has equally many rows, and
    unused ones follow each expert's own; otherwise they all follow the last expert's.

    Args:
        num_experts: Of the whole group. Rank r owns the r-th equal run of them.
        wire: "fp8", "mxfp8" or "int8": what crosses the link here, and in `combine`'s gradient. None for x's
            dtype, which the rows have either way.
    """
    check_tensor("x", x)
    check_shape("x", x, T=None, H=None)
    check_integer("num_experts", num_experts, 1)
    check_slots(x, expert_ids, expert_weights, num_experts)
    if wire is not None:
        check_choice("wire", wire, WIRES)
    if group is None:
        raise ValueError("dispatch needs a group, such as torch.distributed.group.WORLD; got None")
    check_capacities(capacity, expert_capacity)
    expert_ids, dropped = drop_excess(expert_ids, num_experts, expert_capacity)
    about = describe_call(x, wire, x, expert_weights)
    plan = plan_dispatch(expert_ids, num_experts, group, capacity, expert_capacity, about=about, padded=True)
    arrived = send(x, expert_weights, plan, wire, is_padded=expert_capacity is not None)
    return Dispatched(*arrived, dropped, plan, wire)


def combine(rows: Tensor, dispatched: Dispatched, *, weigh: bool = True) -> Tensor:
    """Send the experts' outputs home, and add up each token's. Differentiable.

    Args:
        rows: (capacity, N), in the order of `dispatched.rows`. Unused rows are never read.
        weigh: Multiply each row by its slot's weight. False if the experts have done so.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched must be what ng.moe.dispatch returned; got {type(dispatched).__name__}")
    check_tensor("rows", rows)
    check_shape("rows", rows, capacity=dispatched.rows.shape[0], N=None)
    check_device("rows", rows, dispatched.rows.device)
    row_weights = dispatched.expert_weights if weigh else None
    return ops.collect(rows, dispatched._plan, dispatched.expert_ids, dispatched._wire, row_weights)


def describe_call(x: Tensor, how: str | None, *leaves: Tensor) -> str:
    """Ranks that differed in their gradients would part ways only in backward, long after the cause."""
    wanted = "".join(["1" if torch.is_grad_enabled() and leaf.requires_grad else "0" for leaf in leaves])
    return f"{x.dtype} {how} {wanted}"


def send(
    x: Tensor, expert_weights: Tensor, plan: Plan, wire: str | None, *, is_padded: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The first fields of `Dispatched`."""
    offs, expert_of_row = _lay_out(plan.tensors[0], plan.capacity, is_padded)
    row_weights = ops.spread(expert_weights.float(), plan, None)
    return ops.spread(x, plan, expert_of_row, wire), offs, expert_of_row, row_weights


def _lay_out(ends: Tensor, capacity: int, is_padded: bool) -> tuple[Tensor, Tensor]:
    """The offsets, and each row's expert."""
    local = ends.shape[0]
    if not is_padded:
        row = torch.arange(capacity, dtype=ends.dtype, device=ends.device)
        expert = torch.searchsorted(ends, row, right=True, out_int32=True)
        return ends, expert.masked_fill_(expert == local, -1)
    expert, place = (
        torch.arange(n, dtype=ends.dtype, device=ends.device) for n in (local, capacity // local)
    )
    counts = torch.nn.functional.pad(ends, (1, 0)).diff()
    return (expert + 1) * (capacity // local), expert[:, None].where(place < counts[:, None], -1).flatten()
