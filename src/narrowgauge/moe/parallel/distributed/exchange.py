"""Each exchange as one all-to-all, whose splits the plan has. `Exchange` describes each method."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.comm import wire as wires
from narrowgauge.comm.calls import make_tag
from narrowgauge.comm.members import Member
from narrowgauge.core.formats import BLOCK, E4M3
from narrowgauge.core.operand import Operand, blockwise, empty_blockwise
from narrowgauge.moe.kernels import kernels
from narrowgauge.moe.parallel.distributed.planning import Messages, connect, scatter_to_rows
from narrowgauge.quant.blockwise.cast import cast_fp8


class DistributedExchange:
    def __init__(self, member: Member, messages: Messages, backend: str) -> None:
        self._transport, self._messages, self._backend = connect(member), messages, backend
        self._sent, self._received = messages.splits.tolist()
        self._rows_of_arrival = messages.rows_of_arrival[: sum(self._received)]

    def spread(self, tokens: Tensor, out: Tensor, wire: str | None) -> None:
        if wire is None:
            arrived = self._send(tokens.to(out.dtype), None)
        else:
            arrived = wires.decode(self._send(wires.encode(tokens, wire), wire), wire, out.shape[1])
        kernels(self._backend).gather_rows(arrived, self._messages.arrival_of_row, out)

    def spread_fp8(self, tokens: Tensor, out: Operand, rule: str) -> None:
        cast = empty_blockwise(tokens, 1, len(tokens), tokens.shape[1], 1)
        cast_fp8(tokens, cast, None, backend=self._backend, rule=rule)
        # A message is each panel's codes and then its scale, in words.
        words = [cast.data.view(torch.int32), cast.scale.view(torch.int32)[..., None]]
        arrived = self._send(torch.cat([part[:, 0].transpose(0, 1) for part in words], dim=2), rule)
        codes, scales = (part.contiguous() for part in arrived.transpose(0, 1)[:, None].split(BLOCK // 4, 3))
        panels = blockwise(codes.view(E4M3), scales[..., 0].view(torch.float32), 1)
        kernels(self._backend).gather_panels(panels, self._messages.arrival_of_row, out)

    def collect(self, parts: Sequence[Tensor], row_weights: Tensor | None, out: Tensor) -> None:
        sums = parts[0].new_empty((len(self._rows_of_arrival), out.shape[1]))
        kernels(self._backend).sum_rows(parts, self._rows_of_arrival, sums, row_weights)
        returned = self._send_back(sums, row_weights is None)
        kernels(self._backend).sum_rows([returned], self._messages.messages_of_token, out)

    def spread_slots(self, values: Tensor) -> Tensor:
        arrived = self._send(values, "slots")[:-1]
        return scatter_to_rows(arrived, self._rows_of_arrival, len(self._messages.arrival_of_row))

    def collect_slots(self, values: Tensor) -> Tensor:
        returned = self._send_back(pad(values, (0, 1))[self._rows_of_arrival], "slots")
        returned[-1].zero_()
        slot = torch.arange(returned.shape[1], device=values.device)
        return returned[self._messages.message_of_slot, slot]

    def _send(self, tokens: Tensor, about: Hashable) -> Tensor:
        if len(tokens):
            messages = tokens.index_select(0, self._messages.token_of_message[: sum(self._sent)])
        else:
            messages = tokens.new_zeros((sum(self._sent), *tokens.shape[1:]))
        tag = make_tag("moe.dispatch", tokens.dtype, tokens.shape[1:], about)
        return self._transport.swap_rows(messages, self._sent, self._received, tag)

    def _send_back(self, sums: Tensor, about: Hashable) -> Tensor:
        tag = make_tag("moe.combine", sums.dtype, sums.shape[1:], about)
        return self._transport.swap_rows(sums, self._received, self._sent, tag)
