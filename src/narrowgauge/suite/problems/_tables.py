"""Rows that go to their owners, or are fetched from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def sort_by_owner(link: Link, owners: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """A stable order, and how many of it leave for and arrive from each rank."""
    owners, order = owners.sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(link.size + 1, device=owners.device))
    return order, *link.announce(starts.diff())


def fetch(link: Link, shard: Tensor, ids: Tensor, rows_per_rank: int) -> Tensor:
    """Rows of the table that the ranks' shards make up, in the order asked."""
    order, leaving, arriving = sort_by_owner(link, ids // rows_per_rank)
    asked = link.send(ids[order] % rows_per_rank, leaving, arriving)
    rows = link.send(shard.index_select(0, asked), arriving, leaving)
    return torch.empty_like(rows).index_copy_(0, order, rows)


def send_rotated(link: Link, rows: Tensor, leaving: Sequence[int], arriving: Sequence[int]) -> Tensor:
    """As `Link.send`, but run i of both lists is that of rank `(r + i) % W`."""
    wrap = -link.rank % link.size
    leaving, arriving = ([*each[wrap:], *each[:wrap]] for each in (leaving, arriving))
    arrived = link.send(_roll(rows, sum(leaving[: link.rank])), leaving, arriving)
    return _roll(arrived, -sum(arriving[: link.rank]))


def _roll(rows: Tensor, shift: int) -> Tensor:
    return rows.roll(shift, 0) if shift else rows


def draw_counts(draw: Draw, least: int) -> tuple[list[int], list[int]]:
    """Uneven rows that this rank sends and receives, in `send_rotated`'s order."""

    def count(source: int, target: int) -> int:
        return least + (3 * source + 5 * target) % 7 * (16 if draw.aligned else 1)

    peers = [(draw.rank + step) % draw.ranks for step in range(draw.ranks)]
    return [count(draw.rank, peer) for peer in peers], [count(peer, draw.rank) for peer in peers]
