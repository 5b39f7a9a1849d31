"""Where each slot goes, and the messages that take it there. A message is one token, for one rank."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge.comm import faults
from narrowgauge.comm.calls import Call, make_tag
from narrowgauge.comm.distributed import Distributed
from narrowgauge.comm.members import Member, Process
from narrowgauge.moe.parallel.chunks import concatenate, own_run, token_slices, with_own_experts
from narrowgauge.moe.routing import Sizes, sort_slots


class Messages(NamedTuple):
    """Those sent are ordered by expert rank, and those that arrive by source rank. -1 is none.

    With chunks, each tensor holds each chunk's in turn, and tokens, messages and rows count from its first.
    """

    message_of_slot: Tensor  # (T, k)
    messages_of_token: Tensor  # (T, k), rising, and each only once
    token_of_message: Tensor
    rows_of_arrival: Tensor  # (capacity, k): what each slot of the token became here
    arrival_of_row: Tensor  # (capacity,), and 0 for unused rows
    splits: Tensor  # on the host: the messages to each rank, and from each

    def split(self, chunks: int) -> list["Messages"]:
        """Views."""
        runs = zip(
            token_slices(len(self.message_of_slot), chunks), _sent_by(self.splits, chunks), strict=True
        )
        return [
            Messages(
                self.message_of_slot[tokens],
                self.messages_of_token[tokens],
                self.token_of_message[sent],
                own_run(self.rows_of_arrival, index, chunks),
                own_run(self.arrival_of_row, index, chunks),
                self.splits.view(2, chunks, -1)[:, index],
            )
            for index, (tokens, sent) in enumerate(runs)
        ]


def empty_messages(expert_ids: Tensor, sizes: Sizes, ranks: int, chunks: int) -> list[Tensor]:
    (tokens, top_k), rows = expert_ids.shape, chunks * sizes.capacity
    sent = rows if sizes.is_static else tokens * top_k
    shapes = ((tokens, top_k), (tokens, top_k), (sent,), (rows, top_k), (rows,))
    splits = torch.empty((2, chunks * ranks), dtype=torch.int64, device="cpu")
    return [*(expert_ids.new_empty(shape, dtype=torch.int64) for shape in shapes), splits]


def connect(member: Member) -> Distributed:
    return Distributed(cast(Process, member))


def plan_on_hosts(
    member: Member, expert_ids: Tensor, sizes: Sizes, about: Hashable, chunks: int
) -> list[Tensor]:
    """This is the only step that waits for the device, and with static sizes it does not.

    Chunks are planned at once, as if each had expert ranks of its own. Each has a row of the experts' ends.
    """
    top_k, transport = expert_ids.shape[1], connect(member)
    expert_ids = with_own_experts(expert_ids, sizes.experts, chunks)
    experts, ranks = chunks * sizes.experts, chunks * member.size
    has_expert = (expert_ids >= 0) & (expert_ids < experts)
    expert = expert_ids.long().where(has_expert, 0)
    expert_rank = (expert // (experts // ranks)).where(has_expert, -1)
    # Of a token's slots for one expert rank, the first leads the message.
    leader = ((expert_rank[:, :, None] == expert_rank[:, None, :]).cumsum(2) == 0).sum(2)
    leads = has_expert & (leader == torch.arange(top_k, device=expert_rank.device))
    by_expert, by_rank = sort_slots(expert_ids, experts), sort_slots(expert_rank.where(leads, -1), ranks)

    own_counts = torch.cat([_sizes(by_expert.offs), _sizes(by_rank.offs)])
    table = transport.dense(own_counts[None], Call(gather_dim=0, about=about, part_of="moe.dispatch")).long()
    counts, messages = table.split([experts, ranks], dim=1)
    totals = counts.sum(0).view(ranks, -1)
    rows = _first_rows(counts, totals, member.rank, sizes)[expert] + by_expert.row_of_slot

    message_of_slot, slot_of_message = by_rank.row_of_slot.gather(1, leader), by_rank.slot_of_row
    if sizes.is_static:
        share = sizes.capacity // member.size
        splits = torch.full((2, ranks), share, device="cpu")
        starts = by_rank.offs - messages[member.rank]
        message_of_slot += expert_rank * share - starts[expert_rank]
        slot_of_message = _pad_to_shares(slot_of_message, starts, messages[member.rank], share)
    else:
        splits = _read_splits(messages, totals.sum(1), member.rank, sizes.capacity)

    sent = _sent_by(splits, chunks)
    routes = _routes(slot_of_message[: sent[-1].stop], expert_rank, rows)
    rows_of_arrival, arrival_of_row = zip(
        *(_invert(own, sizes.capacity) for own in _swap_routes(transport, routes, splits, chunks)),
        strict=True,
    )
    token_of_message = (slot_of_message // top_k).clamp(max=max(len(expert_rank) - 1, 0))
    if chunks > 1:
        for tokens, own in zip(token_slices(len(expert_rank), chunks), sent, strict=True):
            message_of_slot[tokens].sub_(own.start)
            token_of_message[own].clamp_(max=tokens.stop - 1).sub_(tokens.start)
    return [
        totals[member.rank :: member.size].squeeze(0).cumsum(-1).int(),
        message_of_slot.where(has_expert, -1),
        message_of_slot.where(leads, -1).sort(dim=1).values,
        token_of_message,
        concatenate(rows_of_arrival),
        concatenate(arrival_of_row),
        splits,
    ]


def scatter_to_rows(values: Tensor, rows: Tensor, capacity: int) -> Tensor:
    """Values without a row land past the end, each in its own place, which keeps the scatter repeatable."""
    spare = capacity + torch.arange(rows.numel(), device=rows.device)
    out = values.new_zeros(capacity + rows.numel())
    out[rows.flatten().where(rows.flatten() >= 0, spare)] = values.flatten()
    return out[:capacity].clone()


def _sizes(ends: Tensor) -> Tensor:
    return pad(ends, (1, 0)).diff()


def _first_rows(counts: Tensor, totals: Tensor, rank: int, sizes: Sizes) -> Tensor:
    """For each expert, what to add to a slot's position in this rank's sorted order."""
    if sizes.is_padded:
        totals = torch.full_like(totals, sizes.capacity // totals.shape[1])
    starts = (totals.cumsum(1) - totals).flatten()
    return starts + counts[:rank].sum(0) - (counts[rank].cumsum(0) - counts[rank])


def _pad_to_shares(slot_of_message: Tensor, starts: Tensor, counts: Tensor, share: int) -> Tensor:
    """Make each expert rank's run of messages `share` long. Padding names one slot past the last."""
    place, past_the_last = torch.arange(share, device=starts.device), len(slot_of_message)
    order = (starts[:, None] + place).where(place < counts[:, None], past_the_last)
    return pad(slot_of_message, (0, 1), value=past_the_last)[order.flatten()]


def _read_splits(messages: Tensor, needed: Tensor, rank: int, capacity: int) -> Tensor:
    ranks = len(messages)
    table = torch.stack([messages[rank], messages[:, rank::ranks].T.flatten(), needed]).cpu()
    rows, fullest = max((rows, expert_rank) for expert_rank, rows in enumerate(table[2].tolist()))
    if rows > capacity:
        raise faults.overflow(fullest % ranks, rows)
    return table[:2].clone()


def _routes(slot_of_message: Tensor, expert_rank: Tensor, rows: Tensor) -> Tensor:
    """For each message, the row that each slot of its token becomes on its expert rank."""
    token = slot_of_message // expert_rank.shape[1]
    expert_rank, rows = (pad(table, (0, 0, 0, 1), value=-1) for table in (expert_rank, rows))
    receiver = expert_rank.flatten()[slot_of_message]
    return rows[token].where(expert_rank[token] == receiver[:, None], -1).int()


def _sent_by(splits: Tensor, chunks: int) -> list[slice]:
    """Each chunk's messages."""
    counts = map(sum, splits[0].view(chunks, -1).tolist())
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _swap_routes(transport: Distributed, routes: Tensor, splits: Tensor, chunks: int) -> Sequence[Tensor]:
    """What arrives for each chunk, from one exchange."""
    sent, received = splits.view(2, chunks, -1)
    outgoing, incoming = sent.sum(0).tolist(), received.sum(0).tolist()
    arrived, tag = routes.new_empty((sum(incoming), routes.shape[1])), make_tag("moe.dispatch", routes.dtype)
    transport.swap_rows(_transpose_runs(routes, sent), outgoing, arrived, incoming, tag)
    return _transpose_runs(arrived, received.T).split(received.sum(1).tolist())


def _transpose_runs(x: Tensor, lengths: Tensor) -> Tensor:
    """x has a run for each entry of `lengths`, row by row. The result has them column by column."""
    if 1 in lengths.shape:
        return x
    runs, columns = x.split(lengths.flatten().tolist()), lengths.shape[1]
    return torch.cat([run for column in range(columns) for run in runs[column::columns]])


def _invert(arrived: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """`rows_of_arrival` and `arrival_of_row`, from the routes that arrived."""
    rows_of_arrival = pad(arrived.long(), (0, 0, 0, capacity - len(arrived)), value=-1)
    arrival = torch.arange(len(arrived), device=arrived.device)[:, None].expand_as(arrived)
    return rows_of_arrival, scatter_to_rows(arrival, rows_of_arrival[: len(arrived)], capacity)
