"""The token dispatcher: how tokens become their experts' rows, and back. On one rank, or across a group."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from narrowgauge.core.operand import Operand, empty_blockwise
from narrowgauge.moe.kernels import kernels
from narrowgauge.quant.blockwise.cast import cast_fp8


class TokenDispatcher(Protocol):
    """Rows that no slot became are never read, and may be left unwritten. Rows and outputs are dense."""

    def dispatch(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        """Copy each token into its slots' rows. Without a wire it crosses a link in `out`'s dtype."""

    def dispatch_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        """The same, cast once on the source rank by one of `cast_fp8`'s rules, and never decoded."""

    def combine(self, terms: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        """Add up each token's rows of one or two terms. Each expert rank's sum is rounded to their dtype."""

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        """From a number for each slot to a float32 for each row, which is zero for unused rows."""

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        """The inverse, which is zero for slots without an expert."""


class Exchange(NamedTuple):
    """What is left of a dispatcher's call once its messages are packed."""

    send: Callable[[], None]
    unpack: Callable[[], None] = lambda: None


class GroupDispatcher(TokenDispatcher, Protocol):
    """One that crosses ranks."""

    def split(self, chunks: int) -> Sequence["GroupDispatcher"]:
        """If the plan has chunks: one for each chunk's tokens and rows. The whole then serves for no more."""

    def pack(self, call: Callable[[TokenDispatcher], None], *, beside_gemms: bool) -> Exchange:
        """Begin a call of one method. `beside_gemms` leaves most SMs free, and all ranks must agree on it."""


def used_rows(offs: Tensor) -> Tensor | None:
    """How many rows have an expert, on the device. The kernels skip the rest."""
    return offs[-1:] if offs.shape[0] else None


class LocalDispatcher(NamedTuple):
    offs: Tensor
    row_of_slot: Tensor
    token_of_row: Tensor
    backend: str

    def dispatch(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        kernels(self.backend).gather_rows(tokens, self.token_of_row, out, used_rows(self.offs))

    def dispatch_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        cast = empty_blockwise(tokens, 1, tokens.shape[0], tokens.shape[1], 1)
        cast_fp8(tokens, cast, None, backend=self.backend, rule=rule)
        kernels(self.backend).gather_blockwise(cast, self.token_of_row, out, used_rows(self.offs))

    def combine(self, terms: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        kernels(self.backend).sum_rows(terms, self.row_of_slot, out, row_weights, used_rows(self.offs))

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        kernels(self.backend).sort_weights(weights, self.row_of_slot, self.offs, out)

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        kernels(self.backend).unsort_weights(row_values, self.row_of_slot, self.offs, out)
