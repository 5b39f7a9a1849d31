"""The gradient of log-probabilities under top-k and top-p sampling, with the vocabulary split over ranks.

Rank r of W holds `vocab_parallel_logits`, of shape (B, S, V / W) in bfloat16: columns r V / W onwards of
every token's V logits. `target` is (B, S) in int64, indexes the whole vocabulary, and is the same on every
rank. So is `grad_output`, which is (B, S) in bfloat16.

Each token's row is filtered in two steps, and equal logits are always kept or dropped together:

1. Unless `top_k` is None or 0, keep the logits that are at least the k-th largest. k is capped at V.
2. If `top_p` < 1, take the softmax of those, in float32. Keep the largest, and each logit for which the
   strictly larger ones have a probability of less than `top_p` in all.

With p the softmax of the kept logits, the gradient is `grad_output * (onehot(target) - p)` at those
logits, even if the target is dropped, and zero at the others. Each rank returns its own columns of it, as
(B, S, V / W) in float32. It is not summed over ranks.

The reference sends each rank the whole rows of 1 / W of the tokens, so W divides B S. A solution may send
less, such as each rank's largest logits.

The reference bounds its memory by taking B * `chunk_size` of the flattened tokens at a time, and W divides
that number too. There are many chunks. They do not change the result, and a solution need not follow them.

The inputs have ties at the top-k cut-off, and some targets are dropped. No tie spans the top-p cut-off,
and no cumulative probability is within 0.01 of it. The error may be 1e-5 of the result's norm.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems import _vocabulary

RULES = _vocabulary.RULES


def reference(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    grad_output: Tensor,
    tp_group: dist.ProcessGroup | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    chunk_size: int = 1,
) -> Tensor:
    slices, step = vocab_parallel_logits.flatten(0, 1), len(target) * chunk_size
    out = slices.new_empty(slices.shape, dtype=torch.promote_types(slices.dtype, torch.float32))
    for start in range(0, len(slices), step):
        chunk = slice(start, start + step)
        wanted, grad = (
            _vocabulary.own_tokens(x.reshape(-1, 1)[chunk], tp_group) for x in (target, grad_output)
        )
        rows = _vocabulary.filtered(_vocabulary.to_whole_rows(slices[chunk], tp_group), top_k, top_p)
        slope = rows.softmax(1).neg_()
        slope.scatter_(1, wanted, slope.gather(1, wanted) + 1).masked_fill_(rows == -math.inf, 0)
        out[chunk] = _vocabulary.to_slices(slope.mul_(grad), tp_group)
    return out.view(vocab_parallel_logits.shape)


def inputs(draw: Draw) -> tuple[Any, ...]:
    logits, target = _vocabulary.draw_logits_and_target(draw)
    grad, chunk_size = draw.normal(*target.shape, shared=True), _vocabulary.draw_chunk_size(draw)
    return logits, target, grad, None, _vocabulary.TOP_K, _vocabulary.TOP_P, chunk_size
