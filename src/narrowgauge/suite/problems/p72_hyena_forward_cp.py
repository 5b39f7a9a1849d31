"""A long causal convolution between two gates, over a sequence that is sharded.

`x1_seq`, `x2_seq` and `v_seq` are (B, C, S). The W ranks of `group` hold the sequence in problem 71's zigzag
layout if `with_zigzag_splitting`, and otherwise in consecutive pieces. C is `num_groups * group_dim`, and W
divides `num_groups`. h, (`num_groups`, F), and `conv_bias`, (C,), are the same on all ranks. All are
bfloat16. With `u = x2 * v`, `y[c, t]` is `x1[c, t]` times the sum of `conv_bias[c] * u[c, t]` and, for each j
up to t, `h[c // group_dim, j] * u[c, t - j]`. A rank returns its own positions, transposed: (B, S, C).

(In ParallelKernelBench's reference, taps past the sequence's length wrap round, and bring in the future.)
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide


def reference(
    x1_seq: Tensor,
    x2_seq: Tensor,
    v_seq: Tensor,
    h: Tensor,
    conv_bias: Tensor,
    num_groups: int,
    group_dim: int,
    group: dist.ProcessGroup | None = None,
    with_zigzag_splitting: bool = True,
) -> Tensor:
    link = Link(group)
    x1, x2, v = (gather_sequence(link, x, with_zigzag_splitting) for x in (x1_seq, x2_seq, v_seq))
    u, length = wide(x2 * v), x1.shape[2]
    taps = wide(h.chunk(link.size)[link.rank][:, :length]).repeat_interleave(group_dim, 0)
    y = torch.fft.irfft(torch.fft.rfft(u, 2 * length) * torch.fft.rfft(taps, 2 * length))[..., :length]
    y = x1 * (y + conv_bias.chunk(link.size)[link.rank][:, None] * u).to(x1.dtype)
    return scatter_sequence(link, y, with_zigzag_splitting).mT.contiguous()


def gather_sequence(link: Link, x: Tensor, is_zigzag: bool) -> Tensor:
    """This rank's share of the channels, with the whole sequence in order."""
    x = link.swap(x, 1, 2)
    if not is_zigzag or link.size == 1:
        return x
    first, second = x.unflatten(2, (link.size, 2, -1)).unbind(3)
    return torch.cat([first, second.flip(2)], 2).flatten(2)


def scatter_sequence(link: Link, x: Tensor, is_zigzag: bool) -> Tensor:
    if is_zigzag and link.size > 1:
        first, second = x.unflatten(2, (2, link.size, -1)).unbind(2)
        x = torch.stack([first, second.flip(2)], 3).flatten(2)
    return link.swap(x, 2, 1)


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, groups, width, tokens = draw.pick(tiny=(2, 3, 2, 18), realistic=(1, 256 // draw.ranks, 16, 8192))
    groups, taps = groups * draw.ranks, tokens * draw.ranks
    sequences = (draw.normal(batch, groups * width, tokens) for _ in range(3))
    h = draw.normal(groups, taps, scale=2 * taps**-0.5, shared=True)
    bias = draw.normal(groups * width, shared=True)
    return *sequences, h, bias, groups, width, None, True
