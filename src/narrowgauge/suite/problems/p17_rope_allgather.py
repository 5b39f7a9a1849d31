"""Rotary position embeddings on a shard of the sequence, which is then gathered.

Each of W ranks holds `q_local` and `k_local`, (B, S, heads, D), and `cos_local` and `sin_local`, (B, S, D),
which all heads share. D is even, and k may have fewer heads than q. With x1 and x2 the halves of the last
dimension, x becomes `x * cos + cat(-x2, x1) * sin`. Every rank returns the rotated q and k of all ranks,
joined along S in rank order: (B, W * S, heads, D) each. All are bfloat16.
"""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._joins import joined


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]


def reference(
    q_local: Tensor, k_local: Tensor, cos_local: Tensor, sin_local: Tensor
) -> tuple[Tensor, Tensor]:
    q, k = (joined(rotate(x, cos_local, sin_local), 1) for x in (q_local, k_local))
    return q, k


def inputs(draw: Draw) -> tuple[Tensor, ...]:
    batch, length, heads, key_heads, depth = draw.pick(
        tiny=(2, 37, 6, 2, 32), realistic=(2, 1024, 32, 8, 128)
    )
    angles = draw.normal(batch, length, depth // 2, scale=3, dtype=torch.float32).repeat(1, 1, 2)
    q, k = (draw.normal(batch, length, count, depth) for count in (heads, key_heads))
    return q, k, angles.cos().bfloat16(), angles.sin().bfloat16()
