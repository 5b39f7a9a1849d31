"""The kernels around an expert MLP's GEMMs, and the back end that supplies them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.moe.activations import Activation

# What goes into the activation, dense: one matrix in the activation's layout, or a (gate, up) pair.
Preact = Sequence[Tensor]


class Order(NamedTuple):
    """The slots sorted by expert, as `routing` describes."""

    offs: Tensor
    row_of_slot: Tensor
    token_of_row: Tensor
    slot_of_row: Tensor


class BackwardOperands(NamedTuple):
    """What the activation's backward pass hands to three GEMMs. Those that are not needed are absent."""

    rowwise: Sequence[Operand]  # the gradient of `Preact`, for each of gate_up's `WeightCasts.dgrad`
    colwise: Sequence[Operand]  # the same, for each part
    act_colwise: Operand | None  # the forward result
    uncast: Tensor | None = None  # the gradient in bfloat16, unless the recipe is blockwise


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

    def gather_rows(self, x: Tensor, index: Tensor, out: Tensor, used: Tensor | None = None) -> None:
        """`out = x[index]`."""

    def gather_blockwise(self, x: Operand, index: Tensor, out: Operand, used: Tensor | None = None) -> None:
        """The same, for one matrix with a scale for each row."""

    def scatter_rows(self, x: Tensor, targets: Tensor, out: Tensor) -> None:
        """`out[targets] = x`, for the targets that exist, and no other row is touched. x's rows are dense."""

    def sum_rows(
        self,
        terms: Sequence[Tensor],
        index: Tensor,
        out: Tensor,
        row_weights: Tensor | None = None,
        used: Tensor | None = None,
    ) -> None:
        """`out = sum(term[index].sum(1) for term in terms)`, for 1 or 2. -1 and unused rows add nothing."""

    def sum_slots(self, rows: Tensor, slots: int, out: Tensor) -> None:
        """Not in the reference: the same, where each token's slots are adjacent rows."""

    def clear_rows(self, expert_of_row: Tensor, out: Tensor) -> None:
        """`out[expert_of_row < 0] = 0`, and no other row is touched."""

    def clear_tail(self, out: Tensor, used: Tensor | None) -> None:
        """`out[used:] = 0`, or all of it without a count."""

    def activate(
        self,
        preact: Preact,
        row_weights: Tensor,
        activation: Activation,
        out: Operand,
        rule: str,
        used: Tensor | None,
    ) -> None:
        """`out = activation(preact) * row_weights[:, None]`, cast by `rule` if `out` is blockwise."""

    def activate_backward(
        self,
        grad: Tensor,
        preact: Preact,
        row_weights: Tensor,
        activation: Activation,
        dpreact: Preact,
        act: Tensor | None,
        weight_terms: Tensor,
        used: Tensor | None,
    ) -> None:
        """`act` gets the forward result again. The first `weight_terms` sum to the weights' gradient."""

    def activate_backward_fp8(
        self,
        grad: Tensor,
        preact: Tensor,
        row_weights: Tensor,
        activation: Activation,
        blocks: RowBlocks,
        out: BackwardOperands,
        block_sums: Tensor | None,
        weight_terms: Tensor,
        rule: str,
    ) -> None:
        """On Hopper only: the same, rounded to bfloat16 and cast. `block_sums` sums dpreact's row blocks."""

    def bias_backward(
        self,
        dy: Operand,
        row_weights: Tensor,
        bias: Tensor,
        blocks: RowBlocks,
        block_sums: Tensor,
        weight_terms: Tensor,
    ) -> None:
        """Each row block's sum of `dy * row_weights[:, None]`, and terms of each row's `dy @ its bias`."""

    def add_terms(self, terms: Tensor, out: Tensor) -> None:
        """`out = terms.sum(0)`."""


def kernels(backend: str) -> Kernels:
    return cast(Kernels, implementation("narrowgauge.moe.kernels", backend))
