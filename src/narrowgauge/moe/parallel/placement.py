"""Which of a layer's weights a rank holds: its own run of the experts, and a copy of all else."""

from typing import Any, Self

import torch
from torch import Tensor

from narrowgauge.comm.control import member_of
from narrowgauge.comm.members import resolve_group
from narrowgauge.moe.parallel.ops import sum_gradient
from narrowgauge.moe.parallel.plan import check_divides


class Placement:
    """Without a group, one rank holds everything."""

    def __init__(self, group: Any, experts: int, sums_gradients: bool) -> None:
        self.group = None if group is None else resolve_group(group)
        self._rank: int = 0 if group is None else group.rank()
        ranks = 1 if group is None else group.size()
        check_divides(experts, ranks)
        self._experts, self.local_experts, self._sums_gradients = experts, experts // ranks, sums_gradients

    def __deepcopy__(self, _: Any) -> Self:
        """A process group cannot be copied."""
        return self

    def copy_of(self, weight: Tensor) -> Tensor:
        return sum_gradient(weight, self.group) if self.group is not None and self._sums_gradients else weight

    def part_of(self, weight: Any) -> Tensor:
        """A DTensor tells checkpoints and optimizers that the ranks' experts differ."""
        return weight.to_local() if self.group is not None and _is_dtensor(weight) else weight

    def select(self, saved: Tensor, weight: Tensor) -> Tensor:
        """This rank's experts, if `saved` has all of them."""
        if self.group is None or _is_dtensor(weight) or saved.shape[:1] != (self._experts,):
            return saved
        return saved.narrow(0, self._rank * self.local_experts, self.local_experts).clone()

    def generators(self, device: torch.device) -> tuple[torch.Generator | None, torch.Generator | None]:
        """For the copies and for this rank's experts, whether or not the ranks have the same seed."""
        if self.group is None or device.type == "meta":
            return None, None
        own_seed = int(torch.randint(2**62, (), device="cpu"))
        seed = member_of(self.group).agree("the initialization of an MoE layer", own_seed)[0]
        for_copies, for_experts = (torch.Generator(device).manual_seed(seed + n) for n in (0, 1 + self._rank))
        return for_copies, for_experts


def _is_dtensor(weight: Tensor) -> bool:
    return hasattr(weight, "to_local")
