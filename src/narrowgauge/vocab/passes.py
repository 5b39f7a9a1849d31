"""The passes over one rank's logits, and the back end that supplies them.

In place of a row of logits, a rank sends its float32 local stats: a header, then some values. The last value
counts `weight` times, and the others once, so that all ranks' values have the row's softmax denominator. For
the slice [1, 3, 3, 0], which starts the vocabulary, and target 0:

                       target's logit   width   weight                target's bits   values
    local_max_sum      1                4       2 + e^-2 + e^-3       0               3
    local_top_k, k=1   1                4       2                     0               3
    local_top_k, k=3   1                4       1                     0               3 3 1
"""

from typing import NamedTuple, Protocol, cast

from torch import Tensor

from narrowgauge.core.backend import implementation

# The target's logit, or zero if another rank has it; the width of the slice; the weight; and the bits
# of the target, clamped to int32.
HEADER = 4
TARGET = 3
# The bits of a threshold that one pass of the radix select finds, and the pivots that this takes.
DIGIT_BITS = 4
PIVOTS = 2**DIGIT_BITS - 1


class Softmax(NamedTuple):
    """The rows of a (3, tokens) tensor. A kept logit's log-probability is `logit - row_max - log_sum`."""

    row_max: Tensor
    log_sum: Tensor  # NaN if the token has no result
    threshold: Tensor  # smaller logits are dropped; NaN if the ranks disagree


class Passes(Protocol):
    """`logits` is (B, S, width), with any strides, and starts at column `first` of the vocabulary.

    All else is contiguous, and has B * S tokens.
    """

    def local_max_sum(self, logits: Tensor, target: Tensor, first: int, threshold: Tensor | None) -> Tensor:
        """The online softmax's stats: the largest logit, and the sum of exp over those >= `threshold`."""

    def local_top_k(self, logits: Tensor, target: Tensor, first: int, k: int) -> Tensor:
        """The k largest logits, padded with -inf. The last stands for its further ties too.

        NaN is taken as +inf, which spoils a softmax just the same.
        """

    def compare_targets(self, stats: Tensor, state: Tensor | None) -> Tensor:
        """A fault word if all ranks' stats, (ranks, tokens, ...), differ in any target, or else zero.

        A kernel also reports it in the `state` of a symmetric workspace.
        """

    def merge(
        self,
        stats: Tensor,
        fault: Tensor | None,
        target: Tensor,
        width: int,
        threshold: Tensor | None,
        top_k: int,
        top_p: float,
    ) -> tuple[Tensor, Tensor]:
        """Merge and filter all ranks' stats. Returns log-probabilities and a `Softmax`: NaN after a fault."""

    def histogram(self, logits: Tensor, pivots: Tensor, row_max: Tensor | None) -> Tensor:
        """A cumulative histogram, (tokens, PIVOTS): the count of logits >= each pivot.

        With `row_max`, it sums exp(logit - row_max) instead. It is float64, so that counts are exact. A count
        at -inf may be too high.
        """

    def backward(
        self, logits: Tensor, target: Tensor, first: int, softmax: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        """`out = grad * (onehot(target) - probability)` for the logits that are kept, and zero for others.

        A row whose `grad` is zero is masked out of the loss, so it gets zeros even if it has no result.
        """


def passes(backend: str) -> Passes:
    """These have no GEMMs, so Hopper has none of its own."""
    return cast(Passes, implementation("narrowgauge.vocab", "triton" if backend == "hopper" else backend))
