"""The passes over one rank's logits, and the back end that supplies them.

In place of a row, a rank sends a float32 **record** of it: a header, then some values. The last value counts
`weight` times, and the others once. Together, the ranks' values have the same softmax denominator as the row.
"""

from typing import NamedTuple, Protocol, cast

from torch import Tensor

from narrowgauge.core.backend import implementation

# The target's logit, or zero if another rank has it; the width of the slice; the weight; and the bits
# of the target, clamped to int32.
HEADER = 4
TARGET = 3
# What one tally tells about a cut-off, and the pivots that this takes.
DIGIT_BITS = 4
PIVOTS = 2**DIGIT_BITS - 1


class Softmax(NamedTuple):
    """The rows of a (3, tokens) tensor. A kept logit's log-probability is `logit - peak - log_total`."""

    peak: Tensor
    log_total: Tensor  # NaN if the token has no result
    floor: Tensor  # smaller logits are dropped; NaN if the ranks disagree


class Passes(Protocol):
    """`logits` is (B, S, width), with any strides, and starts at column `first` of the vocabulary.

    All else is contiguous, and has B * S tokens.
    """

    def summarize(self, logits: Tensor, target: Tensor, first: int, floor: Tensor | None) -> Tensor:
        """Records of one value: the largest logit, weighted to stand for all that reach `floor`."""

    def shortlist(self, logits: Tensor, target: Tensor, first: int, k: int) -> Tensor:
        """Records of the k largest logits, padded with -inf. The last stands for its further ties too.

        NaN is taken as +inf, which spoils a softmax just the same.
        """

    def compare_targets(self, records: Tensor, state: Tensor | None) -> Tensor:
        """A fault word if all ranks' records, (ranks, tokens, ...), differ in any target, or else zero.

        A kernel also reports it in the `state` of a symmetric workspace.
        """

    def settle(
        self,
        records: Tensor,
        fault: Tensor | None,
        target: Tensor,
        width: int,
        floor: Tensor | None,
        top_k: int,
        top_p: float,
    ) -> tuple[Tensor, Tensor]:
        """Filter all ranks' records. Returns the log-probabilities and a `Softmax`: NaN after a fault."""

    def tally(self, logits: Tensor, pivots: Tensor, peak: Tensor | None) -> Tensor:
        """For each of (tokens, PIVOTS), the count of logits that reach it, or their sum of exp(logit - peak).

        It is float64, so that counts are exact. A count at -inf may be too high.
        """

    def differentiate(
        self, logits: Tensor, target: Tensor, first: int, softmax: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        """`out = grad * (onehot(target) - probability)` for the logits that are kept, and zero for others.

        A row whose `grad` is zero is masked out of the loss, so it gets zeros even if it has no result.
        """


def passes(backend: str) -> Passes:
    """These have no products, so Hopper has none of its own."""
    return cast(Passes, implementation("narrowgauge.vocab", "triton" if backend == "hopper" else backend))
