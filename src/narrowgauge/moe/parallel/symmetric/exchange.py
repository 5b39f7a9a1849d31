"""From tensors to launches of the dispatch and combine kernels. `Exchange` describes each method."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.backend import capability
from narrowgauge.core.elements import writes_fp8
from narrowgauge.core.operand import Operand
from narrowgauge.moe.parallel.symmetric import tiles
from narrowgauge.moe.parallel.symmetric.combine import portable_combine
from narrowgauge.moe.parallel.symmetric.dispatch import portable_dispatch


class SymmetricExchange(NamedTuple):
    transport: Symmetric
    places: Tensor
    capacity: int

    def spread(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        self._spread(tokens, out, None, wire, None)

    def spread_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        self._spread(tokens, out.data.view(torch.uint8), out.scale, None, rule)

    def collect(self, parts: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        slots, width, ranks = self.places.shape[1], out.shape[1], self.transport.workspace.ranks
        methods, span = tiles.for_combine(slots, width, parts[0].itemsize, len(parts), ranks)
        tag = self.transport.make_tag("moe.combine", parts[0].dtype, slots, width, row_weights is None)
        arguments = (parts[0], parts[1] if len(parts) > 1 else None, row_weights, self.places, out)
        self._launch(portable_combine, arguments, width, span, tag, *methods, capability(out.device) > 0)

    def spread_slots(self, values: Tensor) -> Tensor:
        out = values.new_zeros(self.capacity)
        self._by_slot().spread(values.view(-1, 1), out.view(-1, 1), None)
        return out

    def collect_slots(self, values: Tensor) -> Tensor:
        out = values.new_empty(self.places.shape)
        self._by_slot().collect([values.view(-1, 1)], None, out.view(-1, 1))
        return out

    def _by_slot(self) -> "SymmetricExchange":
        """As if each slot were a token of its own."""
        return self._replace(places=self.places.view(-1, 1))

    def _spread(
        self, tokens: Tensor, out: Tensor, out_scales: Tensor | None, wire: str | None, rule: str | None
    ) -> None:
        slots, width = self.places.shape[1], tokens.shape[1]
        method, span = tiles.for_dispatch(slots, width, out.itemsize, wire, rule, writes_fp8(out.device))
        tag = self.transport.make_tag("moe.dispatch", out.dtype, slots, width, wire, rule)
        self._launch(portable_dispatch, (tokens, self.places, out, out_scales), width, span, tag, method)

    def _launch(
        self,
        kernel: triton.KernelInterface,
        tensors: tuple[Any, ...],
        width: int,
        span: int,
        tag: int,
        *methods: object,
    ) -> None:
        """No host knows the others' tokens, so the grid is always full."""
        space, sizes = self.transport.workspace, (len(self.places), self.capacity)
        for first in range(0, max(width, 1), span):
            arguments = (*tensors, *sizes, first, min(span, width - first), width, space.state, tag)
            self.transport.launch_tiles(kernel, space.blocks, arguments, *methods)
