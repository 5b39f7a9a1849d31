"""A three-dimensional convolution whose input channels are sharded.

`input` is (B, C / W, T, height, width), and `weight` is (O, C / (W groups), kt, kh, kw), in bfloat16. Every
rank of `group` returns the sum over the ranks of `conv3d(input, weight)`, plus its own `bias`, if any, once.
`stride`, `padding` and `dilation` are integers or triples.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | tuple[int, int, int],
    padding: int | tuple[int, int, int],
    dilation: int | tuple[int, int, int],
    groups: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    out = Link(group).sum(functional.conv3d(input, weight, None, stride, padding, dilation, groups))
    return out if bias is None else out + bias.view(-1, 1, 1, 1)


def inputs(draw: Draw) -> tuple[Any, ...]:
    channels, outputs, *volume = draw.pick(
        tiny=(3, 5, 4, 6, 9), realistic=(512 // draw.ranks, 512, 19, 66, 66)
    )
    weight = draw.normal(outputs, channels, 3, 3, 3, scale=(27 * channels * draw.ranks) ** -0.5)
    return draw.normal(1, channels, *volume), weight, draw.normal(outputs, shared=True), 1, 0, 1, 1, None
