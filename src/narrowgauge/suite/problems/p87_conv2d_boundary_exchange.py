"""A convolution of an image whose rows are sharded.

x is (B, C, h, width), the r-th band of rows on rank r of `group`. `weight` is (O, C, kh, kw), and `bias` is
(O,) or None. All are bfloat16. With p = `padding`, at most h, the last p rows of the rank before go above x,
and the first p of the rank after go below it, or zeros at the image's edges. The width gets p zeros on each
side. A rank returns the convolution of that, with its own weight and bias, at `stride`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int = 1,
    padding: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return functional.conv2d(with_halos(Link(group), x, padding), weight, bias, stride, (0, padding))


def with_halos(link: Link, x: Tensor, rows: int) -> Tensor:
    if not rows:
        return x
    above, below = link.halos(x[:, :, -rows:], x[:, :, :rows])
    return torch.cat([above, x, below], 2)


def inputs(draw: Draw) -> tuple[Any, ...]:
    channels, rows, width = draw.pick(tiny=(5, 4, 19), realistic=(1280, 128, 128))
    weight = draw.normal(channels, channels, 3, 3, scale=(9 * channels) ** -0.5, shared=True)
    bias = draw.normal(channels, scale=0.1, shared=True)
    return draw.normal(1, channels, rows, width), weight, bias, 1, 1, None
