"""An attention layer over a sharded sequence, by exchanging it for heads.

The ranks of `group` hold consecutive pieces of `hidden_states`, (B, S, H). With n = `num_heads`, which W
divides, `w_qkv` is (3 n D, H) and `w_o` is (H, n D). All are bfloat16. `hidden_states @ w_qkv.T`, as (B, S,
3, n, D), gives q, k and v. Each head attends across the tokens of the whole sequence, with the scale
`D ** -0.5`, and under `causal` only to those up to its own. A rank returns its own tokens' joined heads times
`w_o.T`.

(ParallelKernelBench's reference attends across the heads of one token, and so needs no other rank.)
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._ulysses import attend, draw_sizes


def reference(
    hidden_states: Tensor,
    w_qkv: Tensor,
    w_o: Tensor,
    group: dist.ProcessGroup | None = None,
    num_heads: int = 8,
    causal: bool = False,
) -> Tensor:
    return layer(Link(group), hidden_states, w_qkv, w_o, num_heads, causal)


def layer(link: Link, x: Tensor, w_qkv: Tensor, w_o: Tensor, heads: int, causal: bool) -> Tensor:
    q, k, v = link.swap((x @ w_qkv.T).unflatten(2, (3, heads, -1)), 3, 1).unbind(2)
    return link.swap(attend(q, k, v, causal), 1, 2).flatten(2) @ w_o.T


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, tokens, heads, width = draw_sizes(draw)
    hidden = heads * width
    w_qkv, w_o = (draw.normal(rows, hidden, scale=hidden**-0.5, shared=True) for rows in (3 * hidden, hidden))
    return draw.normal(batch, tokens, hidden), w_qkv, w_o, None, heads, False
