"""Attention within ranges of a video's tokens, which are shuffled over the ranks.

With R = `cp_shuffle_num`, `query` is (R n, Hq, D), and `key_value` is (R n, Hkv, 2 D) with the keys first, in
bfloat16. Range i is rows i n to (i + 1) n of each of the W ranks of `group`, joined in rank order. The first
`clip_token_nums` keys and values of each range are kept, or all for None or 0, and the ranges are joined. All
queries of range i attend to rows `k_ranges[i, 0]` up to `k_ranges[i, 1]` of that, with the scale `D ** -0.5`
and no mask. `k_ranges` is the same on all ranks. Query head a uses the head `a // (Hq / Hkv)`. A rank returns
its own queries' results, in `query`'s shape.

W divides Hq, and Hkv divides Hq. One of W and Hkv divides the other.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import attend


def reference(
    query: Tensor,
    key_value: Tensor,
    k_ranges: Tensor,
    cp_shuffle_num: int,
    clip_token_nums: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return attend_in_ranges(Link(group), query, key_value, k_ranges, cp_shuffle_num, clip_token_nums)


def attend_in_ranges(
    link: Link, query: Tensor, key_value: Tensor, k_ranges: Tensor, ranges: int, clip: int | None
) -> Tensor:
    bounds = k_ranges.tolist()
    if key_value.shape[1] < link.size:
        key_value = key_value.repeat_interleave(link.size // key_value.shape[1], 1)
    queries, both = (link.swap(x.unflatten(0, (ranges, -1)), 2, 1) for x in (query, key_value))
    k, v = both[:, : clip or None].flatten(0, 1)[None].chunk(2, -1)
    results = [
        attend(q[None], k[:, first:end], v[:, first:end])
        for q, (first, end) in zip(queries, bounds, strict=True)
    ]
    return link.swap(torch.cat(results), 1, 2).flatten(0, 1)


def inputs(draw: Draw) -> tuple[Any, ...]:
    ranges, clip, shared_heads, width = draw.pick(tiny=(3, 13, 2, 24), realistic=(4, 12150, 8, 128))
    shared_heads = shared_heads if draw.ranks % shared_heads == 0 else round_up(shared_heads, draw.ranks)
    rows, heads = ranges * ceil_div(clip, draw.ranks), 3 * max(shared_heads, draw.ranks)
    # Each range sees its own keys, and the last quarter of those before them.
    bounds = [[max(index * clip - clip // 4, 0), (index + 1) * clip] for index in range(ranges)]
    k_ranges = torch.tensor(bounds, dtype=torch.int32, device=draw.device)
    query, key_value = draw.normal(rows, heads, width), draw.normal(rows, shared_heads, 2 * width)
    return query, key_value, k_ranges, ranges, clip, None
