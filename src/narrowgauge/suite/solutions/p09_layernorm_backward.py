"""One pass makes both sums, and they cross together in float32."""

from torch import Tensor

from narrowgauge.suite.problems.p09_layernorm_backward import reference
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(X_hat: Tensor, dY: Tensor) -> tuple[Tensor, ...]:
    if not has_kernels(dY):
        return reference(X_hat, dY)
    from narrowgauge.suite.solutions._reductions import sum_columns

    return Kernels().sum(sum_columns(X_hat, dY)).to(dY.dtype).unbind()
