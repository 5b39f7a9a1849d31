"""The delta rule's kernel, where there are kernels."""

from torch import Tensor

from narrowgauge.suite.problems import _delta_rule
from narrowgauge.suite.solutions._transport import has_kernels


def recur(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    if not has_kernels(q):
        return _delta_rule.recur(q, k, v, decay, beta)
    from narrowgauge.suite.solutions._recurrences import delta_rule

    return delta_rule(q, k, v, decay, beta)
