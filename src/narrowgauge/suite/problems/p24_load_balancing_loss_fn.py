"""The load-balancing loss of a model's MoE routers, averaged over the ranks.

`gate_logits` is a tuple with a (B S, E) bfloat16 tensor for each layer, or one such tensor; E is
`num_experts`. `attention_mask` is (B, S) in int64, with 0 for padding and 1 for a token, and holds for every
layer. None means no padding. Every rank has at least one token.

Over the rows t of all layers together, with m[t] for the mask and p[t] for the softmax of the row:

    f[e] = sum(m[t] * (e is among the top_k largest logits of t)) / sum(m)
    P[e] = sum(m[t] * p[t, e]) / sum(m)
    loss = E * sum(f * P)

Every rank returns the plain mean of the ranks' losses, as a float32 tensor without dimensions. It must be
right to 1 part in 10,000, so the softmax and the sums need float32. No gradient is asked for. A row's chosen
logits never tie with its others. The realistic size is 48 layers of 4 x 4,096 tokens, with 8 of 128 experts.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

RULES = Rules(tolerances={0: 1e-4})


def reference(
    gate_logits: Tensor | Sequence[Tensor],
    num_experts: int,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
) -> Tensor:
    logits = gate_logits if isinstance(gate_logits, Tensor) else torch.cat(list(gate_logits))
    probabilities = logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    chosen = torch.zeros_like(probabilities).scatter_(1, logits.topk(top_k).indices, 1)
    if attention_mask is None:
        mask = probabilities.new_ones((len(logits), 1))
    else:
        mask = attention_mask.reshape(-1, 1).repeat(len(logits) // attention_mask.numel(), 1).to(chosen.dtype)
    loss = num_experts * ((chosen * mask).sum(0) * (probabilities * mask).sum(0)).sum() / mask.sum() ** 2
    dist.all_reduce(loss)
    return loss / dist.get_world_size()


def inputs(draw: Draw) -> tuple[tuple[Tensor, ...], int, int, Tensor]:
    layers, batch, length, experts, top_k = draw.pick(tiny=(3, 3, 94, 12, 2), realistic=(48, 4, 4096, 128, 8))
    lengths = length // 2 + draw.integers(length // 2, batch, 1)
    mask = torch.arange(length, device=draw.device) < lengths
    # Tokens and padding each have their favourites. An even load would give top_k, whatever was counted.
    of_tokens, of_padding = draw.normal(2, experts, dtype=torch.float32)
    favour = torch.where(mask.view(-1, 1), of_tokens, of_padding)

    def draw_layer() -> Tensor:
        logits = favour + draw.normal(experts, scale=0.5) + draw.normal(batch * length, experts)
        best = logits.topk(top_k)
        return logits.scatter(1, best.indices, best.values + 0.5).bfloat16()

    return tuple(draw_layer() for _ in range(layers)), experts, top_k, mask.long()
