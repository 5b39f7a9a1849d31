"""A sample sort: each rank sorts only about its share, and a second exchange evens the shares out."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.solutions._link import Kernels


def solution(local_shard: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    link, own = Kernels(group), local_shard.sort().values
    if link.size == 1:
        return own
    places = torch.arange(link.size, device=own.device)
    samples = own[places * len(own) // link.size] if len(own) else own.new_full((link.size,), torch.inf)
    splitters = link.join(samples).sort().values[link.size :: link.size].contiguous()
    ends = torch.cat([places[:1], torch.searchsorted(own, splitters), places[:1] + len(own)])
    table = link.stack(ends.diff()).tolist()
    bucket = link.send(own, table[link.rank], [row[link.rank] for row in table]).sort().values

    held = [0, *itertools.accumulate(map(sum, zip(*table, strict=True)))]
    due = [rank * (held[-1] // link.size) + min(rank, held[-1] % link.size) for rank in range(link.size + 1)]

    def count(source: int, target: int) -> int:
        return max(min(held[source + 1], due[target + 1]) - max(held[source], due[target]), 0)

    leaving = [count(link.rank, peer) for peer in range(link.size)]
    arriving = [count(peer, link.rank) for peer in range(link.size)]
    return link.send(bucket, leaving, arriving)
