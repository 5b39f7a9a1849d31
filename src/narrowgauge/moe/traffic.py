"""How the fused layer's tokens become its experts' rows, and back: on one rank, or across a group."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, by_rows, empty_blockwise
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.exchange import Exchange, open_exchange
from narrowgauge.quant.blockwise.cast import cast_fp8, recast_fp8


class Traffic(Protocol):
    @property
    def used(self) -> Tensor | None:
        """If set, the rows from this one on hold nothing, and cost nothing."""

    @property
    def keeps_rows(self) -> bool:
        """Whether backward is handed the rows that arrived, rather than the tokens to gather again."""

    def dispatch(self, tokens: Tensor, out: Tensor) -> None: ...

    def dispatch_fp8(
        self, tokens: Tensor, rows: Operand | None, columns: Operand | None, blocks: RowBlocks, rule: str
    ) -> None:
        """The rows, cast as by `cast_fp8`."""

    def recall_fp8(self, kept: Sequence[Tensor], columns: Operand, blocks: RowBlocks, rule: str) -> None:
        """The same, from what forward kept."""

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> None: ...

    def dispatch_weights(self, weights: Tensor) -> Tensor: ...

    def combine_weights(self, grad_weights: Tensor) -> Tensor: ...


def open_traffic(indices: Sequence[Tensor], rows: int, group: str | None, backend: str) -> Traffic:
    """`indices` are a group's plan, or else from an `Order`. Either starts with `offs` and a (T, k) table."""
    if group is None:
        return OneRank(indices[0], indices[1], indices[2], backend)
    return AcrossRanks(open_exchange(indices, rows, group, backend), indices[0][-1:], backend)


class OneRank(NamedTuple):
    offs: Tensor
    row_of_slot: Tensor
    token_of_row: Tensor
    backend: str
    used: None = None
    keeps_rows: bool = False

    def dispatch(self, tokens: Tensor, out: Tensor) -> None:
        kernels(self.backend).gather_rows(tokens, self.token_of_row, out)

    def dispatch_fp8(
        self, tokens: Tensor, rows: Operand | None, columns: Operand | None, blocks: RowBlocks, rule: str
    ) -> None:
        backend, index = self.backend, self.token_of_row
        if rows is not None and columns is None:
            # Each token is cast once, and gathered as bytes.
            cast = empty_blockwise(tokens, 1, len(tokens), tokens.shape[1], 1)
            cast_fp8(tokens, cast, None, backend=backend, rule=rule)
            kernels(backend).gather_panels(cast, index, rows)
        else:
            cast_fp8(tokens, rows, columns, backend=backend, blocks=blocks, rule=rule, gather=index)

    def recall_fp8(self, kept: Sequence[Tensor], columns: Operand, blocks: RowBlocks, rule: str) -> None:
        self.dispatch_fp8(kept[0], None, columns, blocks, rule)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> None:
        kernels(self.backend).sum_rows(parts, self.row_of_slot, out)

    def dispatch_weights(self, weights: Tensor) -> Tensor:
        out = weights.new_empty(weights.numel(), dtype=torch.float32)
        kernels(self.backend).sort_weights(weights, self.row_of_slot, self.offs, out)
        return out

    def combine_weights(self, grad_weights: Tensor) -> Tensor:
        out = grad_weights.new_empty(self.row_of_slot.shape)
        kernels(self.backend).unsort_weights(grad_weights, self.row_of_slot, self.offs, out)
        return out


class AcrossRanks(NamedTuple):
    """Only narrow rows arrive, so a weight gradient's operand is cast from those."""

    exchange: Exchange
    used: Tensor
    backend: str
    keeps_rows: bool = True

    def dispatch(self, tokens: Tensor, out: Tensor) -> None:
        self.exchange.spread(tokens.contiguous(), out, None)

    def dispatch_fp8(
        self, tokens: Tensor, rows: Operand | None, columns: Operand | None, blocks: RowBlocks, rule: str
    ) -> None:
        rows = rows or empty_blockwise(tokens, 1, blocks.rows, tokens.shape[1], 1)
        self.exchange.spread_fp8(tokens.contiguous(), rows, rule)
        if columns is not None:
            recast_fp8(rows, columns, blocks, rule, self.backend)

    def recall_fp8(self, kept: Sequence[Tensor], columns: Operand, blocks: RowBlocks, rule: str) -> None:
        recast_fp8(by_rows(*kept), columns, blocks, rule, self.backend)

    def combine(self, parts: Sequence[Tensor], out: Tensor) -> None:
        self.exchange.collect(parts, None, out)

    def dispatch_weights(self, weights: Tensor) -> Tensor:
        return self.exchange.spread_slots(weights.contiguous())

    def combine_weights(self, grad_weights: Tensor) -> Tensor:
        return self.exchange.collect_slots(grad_weights)
