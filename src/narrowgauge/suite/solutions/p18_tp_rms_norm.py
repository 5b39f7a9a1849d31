from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.solutions._transport import kernels_for


def solution(local_hidden_states: Tensor, local_weight: Tensor, variance_epsilon: float) -> Tensor:
    x = local_hidden_states
    if (transport := kernels_for(x)) is not None and x.numel():
        from narrowgauge.suite.solutions import _sharded_norm

        return _sharded_norm.normalize(transport, x, local_weight, variance_epsilon)
    variance = comm.all_reduce(x.float().square().mean(-1, keepdim=True), op="avg")
    return local_weight * (x * (variance + variance_epsilon).rsqrt()).to(x.dtype)
