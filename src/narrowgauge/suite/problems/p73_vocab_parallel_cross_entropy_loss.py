"""Cross-entropy for each token, with the vocabulary split over ranks.

Rank r of W holds `vocab_parallel_logits`, of shape (B, S, V / W) in bfloat16: columns r V / W onwards of
every token's V logits. `target` is (B, S) in int64, indexes the whole vocabulary, and is the same on every
rank.

Every rank returns `logsumexp(row) - row[target]` for each token's whole row. It is computed in float32,
and returned as (B, S) in the dtype of the logits. The logits must be left unchanged. Only a few numbers
for each token need to cross the link.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw


def reference(
    vocab_parallel_logits: Tensor, target: Tensor, group: dist.ProcessGroup | None = None
) -> Tensor:
    dtype, width = vocab_parallel_logits.dtype, vocab_parallel_logits.shape[-1]
    peak = vocab_parallel_logits.amax(-1, keepdim=True).to(torch.promote_types(dtype, torch.float32))
    dist.all_reduce(peak, dist.ReduceOp.MAX, group=group)
    shifted = vocab_parallel_logits - peak
    column = target[..., None] - dist.get_rank(group) * width
    inside = column.clamp(0, width - 1)
    picked = shifted.gather(-1, inside).where(column == inside, 0)
    sums = torch.cat([picked, shifted.exp_().sum(-1, keepdim=True)], -1)
    dist.all_reduce(sums, group=group)
    return (sums[..., 1].log() - sums[..., 0]).to(dtype)


def inputs(draw: Draw) -> tuple[Tensor, Tensor, None]:
    length, vocabulary = draw.pick(tiny=(24, 2520), realistic=(2048, 128256))
    width = vocabulary // draw.ranks
    return (
        draw.normal(2, length, width, scale=2),
        draw.integers(width * draw.ranks, 2, length, shared=True),
        None,
    )
