"""Whether a solution may launch kernels, and the transport for those that synchronize with their peers."""

from typing import TYPE_CHECKING

from torch import Tensor

from narrowgauge.comm.control import member_of
from narrowgauge.core.backend import choose_backend

if TYPE_CHECKING:
    from narrowgauge.comm.symmetric.transport import Symmetric


def kernels_for(x: Tensor) -> "Symmetric | None":
    """The default group's symmetric transport, or None where it uses torch.distributed."""
    return member_of(None).kernels(x.device, choose_backend(x.device))


def has_kernels(x: Tensor) -> bool:
    """Whether x's back end launches Triton kernels at all."""
    return choose_backend(x.device) != "reference"
