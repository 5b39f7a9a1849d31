"""What both transports do with a plan, and how the one in use is found."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from narrowgauge.comm.members import find_member
from narrowgauge.core.operand import Operand


class Sizes(NamedTuple):
    """Equal on all ranks."""

    experts: int  # of the whole group
    capacity: int
    is_static: bool  # no rank sends another more than its equal share of the capacity
    is_padded: bool  # each expert's rows start at its equal share of the capacity


class Exchange(Protocol):
    """Rows that no slot became are never read, and may be left unwritten. All tensors are dense."""

    def spread(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        """Copy each token into its slots' rows. Without a wire it crosses the link in `out`'s dtype."""

    def spread_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        """The same, cast at home by one of `cast_fp8`'s rules, and never decoded."""

    def collect(self, parts: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        """Add up each token's rows in one or two parts. Each owner's sum is rounded to their dtype."""

    def spread_slots(self, values: Tensor) -> Tensor:
        """From a float32 for each slot to one for each row, which is zero for unused rows."""

    def collect_slots(self, values: Tensor) -> Tensor:
        """The inverse, which is zero for slots without an expert."""


def make_plan(expert_ids: Tensor, sizes: Sizes, about: Hashable, group: str, backend: str) -> list[Tensor]:
    """The local experts' ends, were they not padded; then the transport's tensors, the first one (T, k)."""
    member = find_member(group)
    if (transport := member.kernels(expert_ids.device, backend)) is None:
        from narrowgauge.moe.parallel.distributed.planning import plan_on_hosts

        return plan_on_hosts(member, expert_ids, sizes, about)
    from narrowgauge.moe.parallel.symmetric.planning import plan_on_device

    return plan_on_device(transport, expert_ids, sizes, about)


def open_exchange(plan: Sequence[Tensor], capacity: int, group: str, backend: str) -> Exchange:
    member = find_member(group)
    if (transport := member.kernels(plan[0].device, backend)) is None:
        from narrowgauge.moe.parallel.distributed.exchange import DistributedExchange
        from narrowgauge.moe.parallel.distributed.planning import Messages

        return DistributedExchange(member, Messages(*plan[1:]), backend)
    from narrowgauge.moe.parallel.symmetric.exchange import SymmetricExchange

    return SymmetricExchange(transport, plan[1], capacity)
