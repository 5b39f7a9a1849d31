"""A short causal convolution of each channel, over a sequence in zigzag layout.

The sequence is cut into 2 W chunks of n, and rank r of `group` holds chunk r and then chunk `2 W - 1 - r`: x
is (B, C, 2 n), in bfloat16. `weight` is (C, 1, K), with K - 1 at most n. Over the whole sequence, with zeros
before its start, `y[c, t]` is the sum over j of `weight[c, 0, j] * x[c, t - (K - 1) + j]`. A rank returns its
own positions, with its own weight, in x's shape.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(x: Tensor, weight: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    chunks = torch.cat([fetch_halos(Link(group), x, weight.shape[2] - 1), x.unflatten(2, (2, -1))], 3)
    y = functional.conv1d(chunks.movedim(2, 0).flatten(0, 1), weight, groups=len(weight))
    return torch.cat(y.chunk(2), 2)


def fetch_halos(link: Link, x: Tensor, length: int) -> Tensor:
    """The positions before each of the two chunks: (B, C, 2, length)."""
    first, second = x.unflatten(2, (2, -1))[..., x.shape[2] // 2 - length :].unbind(2)
    before, after = link.halos(first, second)
    return torch.stack([before, first if link.rank == link.size - 1 else after], 2)


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, channels, chunk = draw.pick(tiny=(2, 5, 19), realistic=(1, 8192, 4096))
    return draw.normal(batch, channels, 2 * chunk), draw.normal(channels, 1, 7, scale=0.4, shared=True), None
