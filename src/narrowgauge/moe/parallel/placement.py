"""Which of a layer's weights a rank holds: its own run of the experts, and a copy of all else."""

from collections.abc import Sequence
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.comm.control import member_of
from narrowgauge.comm.members import resolve_group
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.gemm.weights import local_part
from narrowgauge.moe.parallel.ops import sum_gradient
from narrowgauge.moe.parallel.plan import check_divides
from narrowgauge.runtime.compat.eager import without_modes


class Placement:
    """Without a group, one rank holds everything."""

    def __init__(self, group: ProcessGroup | None, experts: int) -> None:
        self.group = None if group is None else resolve_group(group)
        self._rank: int = 0 if group is None else group.rank()
        ranks = 1 if group is None else group.size()
        check_divides(experts, ranks)
        self._experts, self.local_experts, self._is_checked = experts, experts // ranks, ranks == 1

    def __deepcopy__(self, _: object) -> Self:
        """A process group cannot be copied."""
        return self

    def copy_of(self, weight: Tensor) -> Tensor:
        return weight if self.group is None else sum_gradient(self.part_of(weight), self.group)

    def part_of(self, weight: Tensor) -> Tensor:
        return local_part(weight) if self.group is not None and is_dtensor(weight) else weight

    def select(self, saved: Tensor, weight: Tensor, is_split: bool) -> Tensor:
        """What `weight` can be loaded from, given all the experts or this rank's."""
        if self.group is None or is_dtensor(saved):
            return saved
        if is_split and saved.shape[:1] == (self._experts,):
            saved = saved.narrow(0, self._rank * self.local_experts, self.local_experts).clone()
        if is_dtensor(weight) and saved.shape == weight.to_local().shape:
            return self._as_dtensor(saved, weight.device_mesh, weight.placements)
        return saved

    def distribute(self, weight: Tensor, is_split: bool, mesh: "dist.DeviceMesh") -> Tensor:
        from torch.distributed.tensor import Replicate, Shard

        if self.group is None:
            raise RuntimeError("distribute needs a layer made with a group")
        ranks = dist.get_process_group_ranks(self.group)
        if mesh.ndim != 1 or mesh.mesh.tolist() != ranks:
            raise ValueError(f"mesh must have one dimension, of the group's ranks {ranks}; got {mesh}")
        return self._as_dtensor(self.part_of(weight).detach(), mesh, [Shard(0) if is_split else Replicate()])

    def generators(self, device: torch.device) -> tuple[torch.Generator | None, torch.Generator | None]:
        """For the copies and for this rank's experts, whether or not the ranks have the same seed."""
        if self.group is None or device.type == "meta":
            return None, None
        own_seed = int(torch.randint(2**62, (), device="cpu"))
        seed = member_of(self.group).agree("the initialization of an MoE layer", own_seed)[0]
        for_copies, for_experts = (torch.Generator(device).manual_seed(seed + n) for n in (0, 1 + self._rank))
        return for_copies, for_experts

    def check_distinct_once(self, experts: Tensor) -> None:
        """DDP and FSDP take ranks to hold the same experts, and silently make it so."""
        if torch.compiler.is_compiling() or self._is_checked or experts.is_meta:
            return
        if experts.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        with without_modes():
            own = experts.detach()[:, 0, :8].tolist()
        everyone = member_of(self.group).agree("an MoE layer's first call", own)
        # Experts that were all copied from one dense layer are alike within a rank too.
        if len(everyone) > 1 and all(theirs == own for theirs in everyone) and own.count(own[0]) < len(own):
            raise RuntimeError(
                "each rank must hold its own experts, but all hold the same ones. DDP or FSDP over the "
                "layer's group does that, as does loading one rank's state everywhere; see MoE.distribute"
            )
        self._is_checked = True

    @staticmethod
    def _as_dtensor(
        local: Tensor, mesh: "dist.DeviceMesh", placements: "Sequence[dist.tensor.Placement]"
    ) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(local, mesh, placements)
