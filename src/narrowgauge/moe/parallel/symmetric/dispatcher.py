"""From tensors to launches of the dispatch and combine kernels. `TokenDispatcher` describes each method."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.backend import capability
from narrowgauge.core.elements import writes_fp8
from narrowgauge.core.operand import Operand
from narrowgauge.moe.parallel.chunks import token_slices
from narrowgauge.moe.parallel.dispatcher import Exchange, TokenDispatcher
from narrowgauge.moe.parallel.symmetric import tiles
from narrowgauge.moe.parallel.symmetric.combine import portable_combine
from narrowgauge.moe.parallel.symmetric.dispatch import portable_dispatch
from narrowgauge.moe.parallel.symmetric.tiles import ROW_BITS

# A block needs all of an SM's registers, as a GEMM's does, so the two run side by side on different SMs.
_SMS_FOR_EACH_BLOCK_BESIDE_GEMMS = 4


class SymmetricDispatcher(NamedTuple):
    transport: Symmetric
    destinations: Tensor
    capacity: int
    max_blocks: int | None = None

    def split(self, chunks: int) -> list["SymmetricDispatcher"]:
        return [
            self._replace(destinations=self.destinations[tokens], capacity=self.capacity // chunks)
            for tokens in token_slices(self.destinations.shape[0], chunks)
        ]

    def pack(self, call: Callable[[TokenDispatcher], None], *, beside_gemms: bool) -> Exchange:
        """One kernel packs, sends and unpacks."""
        share = max(self.transport.workspace.channels // _SMS_FOR_EACH_BLOCK_BESIDE_GEMMS, 1)
        return Exchange(partial(call, self._replace(max_blocks=share) if beside_gemms else self))

    def dispatch(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        self._dispatch(tokens, out, None, wire, None)

    def dispatch_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        self._dispatch(tokens, out.data.view(torch.uint8), out.scale, None, rule)

    @traffic.counted(lambda self, terms, _, out: self.count_bytes(out.shape[1], terms[0].itemsize, None))
    def combine(self, terms: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        top_k, width, ranks = self.destinations.shape[1], out.shape[1], self.transport.workspace.ranks
        configs, span = tiles.for_combine(top_k, width, terms[0].itemsize, len(terms), ranks)
        tag = self._tag("moe.combine", terms[0].dtype, top_k, width, row_weights is None)
        arguments = (terms[0], terms[1] if len(terms) > 1 else None, row_weights, self.destinations, out)
        self._launch(portable_combine, arguments, width, span, tag, *configs, capability(out.device) > 0)

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        self._by_slot().dispatch(weights.contiguous().view(-1, 1), out.zero_().view(-1, 1), None)

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        self._by_slot().combine([row_values.view(-1, 1)], None, out.view(-1, 1))

    def _by_slot(self) -> "SymmetricDispatcher":
        """As if each slot were a token of its own."""
        return self._replace(destinations=self.destinations.view(-1, 1))

    def count_bytes(self, width: int, itemsize: int, wire: str | None) -> int:
        """A token crosses once for each other rank that has any of its experts. Its routes are left out.

        What a combine sends back is counted on the rank that gets it.
        """
        others = [rank for rank in range(self.transport.ranks) if rank != self.transport.rank]
        crossings = sum(int((self.destinations >> ROW_BITS == rank).any(1).sum()) for rank in others)
        return crossings * traffic.bytes_on_wire(width, itemsize, wire)

    @traffic.counted(
        lambda self, tokens, out, _, wire, rule: self.count_bytes(
            tokens.shape[1], out.itemsize, wire or (rule and "fp8")
        )
    )
    def _dispatch(
        self, tokens: Tensor, out: Tensor, out_scales: Tensor | None, wire: str | None, rule: str | None
    ) -> None:
        top_k, width = self.destinations.shape[1], tokens.shape[1]
        config, span = tiles.for_dispatch(top_k, width, out.itemsize, wire, rule, writes_fp8(out.device))
        tag = self._tag("moe.dispatch", out.dtype, top_k, width, wire, rule)
        self._launch(
            portable_dispatch,
            (tokens.contiguous(), self.destinations, out, out_scales),
            width,
            span,
            tag,
            config,
        )

    def _tag(self, name: str, dtype: torch.dtype, *others: Hashable) -> int:
        return self.transport.make_tag(name, dtype, *others, self.max_blocks)

    def _launch(
        self,
        kernel: triton.KernelInterface,
        tensors: tuple[Any, ...],
        width: int,
        span: int,
        tag: int,
        *configs: object,
    ) -> None:
        """No host knows the others' tokens, so the grid is always the largest that it may be."""
        space, sizes = self.transport.workspace, (self.destinations.shape[0], self.capacity)
        blocks = min(space.blocks, self.max_blocks or space.blocks)
        for first in range(0, max(width, 1), span):
            arguments = (*tensors, *sizes, first, min(span, width - first), width, space.state, tag)
            self.transport.launch_tiles(kernel, blocks, arguments, *configs)
