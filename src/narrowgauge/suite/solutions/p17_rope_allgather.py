from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems.p17_rope_allgather import rotate
from narrowgauge.suite.solutions._transport import kernels_for


def solution(q_local: Tensor, k_local: Tensor, cos_local: Tensor, sin_local: Tensor) -> tuple[Tensor, Tensor]:
    q, k = (_rotate_and_gather(x, cos_local, sin_local) for x in (q_local, k_local))
    return q, k


def _rotate_and_gather(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # The kernel keeps a head in registers.
    if (transport := kernels_for(x)) is None or not x.numel() or x.shape[-1] > 2048:
        return comm.all_gather(rotate(x, cos, sin), dim=1)
    from narrowgauge.suite.solutions import _rope_gather

    return _rope_gather.rotate_and_gather(transport, x, cos, sin)
