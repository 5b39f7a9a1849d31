"""Log-probabilities under top-k and top-p sampling, with the vocabulary split over ranks.

Rank r of W holds `vocab_parallel_logits`, of shape (B, S, V / W) in bfloat16: columns r V / W onwards of
every token's V logits. `target` is (B, S) in int64, indexes the whole vocabulary, and is the same on every
rank.

Each token's row is filtered in two steps, and equal logits are always kept or dropped together:

1. Unless `top_k` is None or 0, keep the logits that are at least the k-th largest. k is capped at V.
2. If `top_p` < 1, take the softmax of those, in float32. Keep the largest, and each logit for which the
   strictly larger ones have a probability of less than `top_p` in all.

Every rank returns, as (B, S) in float32, the log-softmax of the kept logits at the target: -inf if it is
dropped.

The reference sends each rank the whole rows of 1 / W of the tokens, so W divides B S. A solution may send
less, such as each rank's largest logits.

The inputs have ties at the top-k cut-off, and some targets are dropped. No tie spans the top-p cut-off,
and no cumulative probability is within 0.01 of it. The error may be 1e-5 of the result's norm.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems import _vocabulary

RULES = _vocabulary.RULES


def reference(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: dist.ProcessGroup | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Tensor:
    slices = vocab_parallel_logits.flatten(0, 1)
    return _vocabulary.log_probs(slices, target.flatten(), tp_group, top_k, top_p).view(target.shape)


def inputs(draw: Draw) -> tuple[Any, ...]:
    logits, target = _vocabulary.draw_logits_and_target(draw)
    return logits, target, None, _vocabulary.TOP_K, _vocabulary.TOP_P
