"""`ng.moe.dispatch` and `ng.moe.combine`, for experts of a user's own."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import check_choice, check_device, check_integer, check_shape, check_tensor
from narrowgauge.moe.parallel import ops
from narrowgauge.moe.parallel.plan import DispatchPlan, describe_call, plan_dispatch
from narrowgauge.moe.routing import check_capacities, check_slots, drop_excess


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What reached this rank: a row for each slot that names one of its experts, sorted by expert."""

    rows: Tensor  # (capacity, H); unused rows are zero
    offs: Tensor  # (E / ranks,) int32: where each local expert's rows end, as `grouped_mm` takes them
    expert_ids: Tensor  # (capacity,) int32: each row's local expert, or -1 if it is unused
    expert_weights: Tensor  # (capacity,) float32; unused rows have zero
    dropped: Tensor  # how many of this rank's own slots were beyond `expert_capacity`
    _plan: DispatchPlan = field(repr=False)
    _wire: str | None = field(repr=False)


def dispatch(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    num_experts: int,
    *,
    group: ProcessGroup,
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
    about, is_padded = describe_call(x, wire, x, expert_weights), expert_capacity is not None
    plan = plan_dispatch(
        expert_ids, num_experts, group, capacity, expert_capacity, about=about, is_padded=is_padded
    )
    arrived = ops.send(x, expert_weights, plan, wire, is_padded=is_padded)
    return Dispatched(*arrived, dropped, plan, wire)


def combine(rows: Tensor, dispatched: Dispatched, *, weigh: bool = True) -> Tensor:
    """Return the experts' outputs to their source ranks, and sum each token's. Differentiable.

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
    return ops.combine(rows, dispatched._plan, dispatched.expert_ids, dispatched._wire, row_weights)
