"""A `TokenDispatcher` whose every method is one all-to-all, with the splits of the plan."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.comm import wire as wires
from narrowgauge.comm.calls import make_tag
from narrowgauge.comm.members import find_member
from narrowgauge.core.formats import BLOCK, E4M3
from narrowgauge.core.operand import Operand, blockwise, empty_blockwise
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.dispatcher import Exchange, TokenDispatcher
from narrowgauge.moe.parallel.distributed.planning import Messages, connect, scatter_to_rows
from narrowgauge.quant.blockwise.cast import cast_fp8


class DistributedDispatcher:
    def __init__(self, group: str, messages: Messages, backend: str) -> None:
        self._group, self._messages, self._backend = group, messages, backend
        self._transport = connect(find_member(group))
        self._sent, self._received = messages.splits.tolist()
        self._rows_of_arrival = messages.rows_of_arrival[: sum(self._received)]
        self._schedule: Callable[[Exchange], None] = _run_now

    def split(self, chunks: int) -> list["DistributedDispatcher"]:
        return [
            DistributedDispatcher(self._group, own, self._backend) for own in self._messages.split(chunks)
        ]

    def pack(self, call: Callable[[TokenDispatcher], None], *, beside_gemms: bool) -> Exchange:
        """The back end chooses its own grids."""
        exchanges: list[Exchange] = []
        deferring = copy.copy(self)
        deferring._schedule = exchanges.append
        call(deferring)
        # Left in the list, it would close a cycle that keeps its buffers.
        return exchanges.pop()

    def dispatch(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        def unpack(arrived: Tensor) -> None:
            rows = arrived if wire is None else wires.decode(arrived, wire, out.shape[1])
            kernels(self._backend).gather_rows(rows, self._messages.arrival_of_row, out)

        self._send(tokens.to(out.dtype) if wire is None else wires.encode(tokens, wire), wire, unpack)

    def dispatch_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        def unpack(arrived: Tensor) -> None:
            parts = arrived.transpose(0, 1)[:, None].split(BLOCK // 4, 3)
            codes, scales = (part.contiguous() for part in parts)
            operand = blockwise(codes.view(E4M3), scales[..., 0].view(torch.float32), 1)
            kernels(self._backend).gather_blockwise(operand, self._messages.arrival_of_row, out)

        cast = empty_blockwise(tokens, 1, len(tokens), tokens.shape[1], 1)
        cast_fp8(tokens, cast, None, backend=self._backend, rule=rule)
        # A message is each K-block's codes and then its scale, in words.
        words = [cast.data.view(torch.int32), cast.scale.view(torch.int32)[..., None]]
        self._send(torch.cat([part[:, 0].transpose(0, 1) for part in words], dim=2), rule, unpack)

    def combine(self, terms: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        def unpack(returned: Tensor) -> None:
            kernels(self._backend).sum_rows([returned], self._messages.messages_of_token, out)

        sums = terms[0].new_empty((len(self._rows_of_arrival), out.shape[1]))
        kernels(self._backend).sum_rows(terms, self._rows_of_arrival, sums, row_weights)
        self._send_back(sums, row_weights is None, unpack)

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        def unpack(arrived: Tensor) -> None:
            out.copy_(scatter_to_rows(arrived[:-1], self._rows_of_arrival, len(out)))

        self._send(weights, "slots", unpack)

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        def unpack(returned: Tensor) -> None:
            returned[-1].zero_()
            out.copy_(returned[self._messages.message_of_slot, torch.arange(out.shape[1], device=out.device)])

        self._send_back(pad(row_values, (0, 1))[self._rows_of_arrival], "slots", unpack)

    def _send(self, tokens: Tensor, about: Hashable, unpack: Callable[[Tensor], None]) -> None:
        if len(tokens):
            messages = tokens.index_select(0, self._messages.token_of_message[: sum(self._sent)])
        else:
            messages = tokens.new_zeros((sum(self._sent), *tokens.shape[1:]))
        tag = make_tag("moe.dispatch", tokens.dtype, tokens.shape[1:], about)
        self._swap(messages, self._sent, self._received, tag, unpack)

    def _send_back(self, sums: Tensor, about: Hashable, unpack: Callable[[Tensor], None]) -> None:
        tag = make_tag("moe.combine", sums.dtype, sums.shape[1:], about)
        self._swap(sums, self._received, self._sent, tag, unpack)

    def _swap(
        self, x: Tensor, sent: list[int], received: list[int], tag: int, unpack: Callable[[Tensor], None]
    ) -> None:
        # A spare row lets it be indexed with 0 when nothing arrives.
        arrived = x.new_empty((sum(received) + 1, *x.shape[1:]))
        send = partial(self._transport.swap_rows, x, sent, arrived[:-1], received, tag)
        self._schedule(Exchange(send, partial(unpack, arrived)))


def _run_now(exchange: Exchange) -> None:
    exchange.send()
    exchange.unpack()
