"""The passes around an expert layer's GEMMs, and the back end that supplies them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand

# What goes into SwiGLU, dense: one (R, 2I) matrix with the gate first, or a (gate, up) pair of (R, I).
Hidden = Sequence[Tensor]


class Order(NamedTuple):
    """The slots sorted by expert, as `routing` describes."""

    slot_of_row: Tensor
    in_tail: Tensor
    token_of_row: Tensor
    row_of_slot: Tensor
    offs: Tensor


class BackwardCasts(NamedTuple):
    """The operands that SwiGLU's backward pass hands to three GEMMs. Those that are not needed are absent."""

    by_token: Operand | None  # the gradient of `Hidden`, with its parts' panels one after another
    by_channel: Sequence[Operand]  # its transpose, for each part
    activations: Operand | None  # the transpose of the forward result, in squares


class Kernels(Protocol):
    """Each function writes every element of its outputs, which are dense, and computes in float32.

    But it may skip the rows from `used` on, a count on the device, and those in none of the `blocks`.
    """

    def sort_slots(self, expert_ids: Tensor, out: Order) -> None:
        """Stably. Any id that names no expert goes to the tail."""

    def sort_weights(self, weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
        """`out[row_of_slot] = weights`, but zero in the tail."""

    def unsort_weights(self, row_weights: Tensor, row_of_slot: Tensor, offs: Tensor, out: Tensor) -> None:
        """`out = row_weights[row_of_slot]`, but zero from the tail."""

    def gather_rows(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        """`out = x[index]`."""

    def gather_panels(self, x: Operand, index: Tensor, out: Operand) -> None:
        """The same, for one matrix with a scale for each row."""

    def sum_rows(
        self, parts: Sequence[Tensor], index: Tensor, out: Tensor, row_weights: Tensor | None = None
    ) -> None:
        """`out = sum(part[index].sum(1) for part in parts)`, for one or two dense parts. -1 adds nothing."""

    def clear_rows(self, expert_of_row: Tensor, out: Tensor) -> None:
        """`out[expert_of_row < 0] = 0`, and no other row is touched."""

    def swiglu(self, hidden: Hidden, row_weights: Tensor, out: Tensor, used: Tensor | None = None) -> None:
        """`out = silu(gate) * up * row_weights[:, None]`."""

    def swiglu_fp8(
        self, hidden: Hidden, row_weights: Tensor, out: Operand, rule: str, used: Tensor | None
    ) -> None:
        """The same, cast."""

    def swiglu_backward(
        self,
        grad: Tensor,
        hidden: Hidden,
        row_weights: Tensor,
        grad_hidden: Hidden,
        out: Tensor | None,
        used: Tensor | None = None,
    ) -> Tensor:
        """Returns the gradient of `row_weights`. `out` receives the forward result again."""

    def swiglu_backward_fp8(
        self,
        grad: Tensor,
        hidden: Hidden,
        row_weights: Tensor,
        blocks: RowBlocks,
        out: BackwardCasts,
        rule: str,
    ) -> Tensor:
        """The same, rounded to bfloat16 and then cast."""


def kernels(backend: str) -> Kernels:
    return cast(Kernels, implementation("narrowgauge.moe.kernels", backend))


def gate_and_up(hidden: Hidden) -> Sequence[Tensor]:
    return hidden[0].tensor_split(2, dim=1) if len(hidden) == 1 else hidden


def empty_activations(hidden: Hidden) -> Tensor:
    rows, width = hidden[0].shape
    return hidden[0].new_empty((rows, width * len(hidden) // 2))
