"""Which token dispatcher a call takes."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from narrowgauge.comm.members import find_member
from narrowgauge.core.backend import implementation
from narrowgauge.moe.parallel.dispatcher import LocalDispatcher, TokenDispatcher
from narrowgauge.runtime.op import SHAPES_ONLY
from narrowgauge.runtime.plans import opaque


def open_dispatcher(routing: Sequence[Tensor], rows: int, group: str | None, backend: str) -> TokenDispatcher:
    """`routing` is a `DispatchPlan`'s tensors, which start with `offs` and a (T, k) table."""
    if backend == SHAPES_ONLY:
        return cast(TokenDispatcher, implementation(__name__, backend))
    if group is None:
        return LocalDispatcher(routing[0], routing[1], routing[2], backend)
    if (transport := find_member(group).kernels(routing[0].device, backend)) is None:
        from narrowgauge.moe.parallel.distributed.dispatcher import DistributedDispatcher
        from narrowgauge.moe.parallel.distributed.planning import Messages

        return opaque(DistributedDispatcher, group, Messages(*routing[1:]), backend)
    from narrowgauge.moe.parallel.symmetric.dispatcher import SymmetricDispatcher

    return SymmetricDispatcher(transport, routing[1], rows)
