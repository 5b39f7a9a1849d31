"""The sigmoid loss of this rank's images against all ranks' texts.

`image_features` and `text_features` are (B, D) in bfloat16, on each rank of `group`. For an image and a text,
`z = logit_scale * image . text + logit_bias`, and y is 1 if they are the same row of the same rank, and
otherwise -1. The result is the sum of `softplus(-y * z)` over this rank's images and all texts, over B: 0-d
in bfloat16. It is not reduced across ranks, and no gradient is asked for.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link, wide

# The logits and each block's sum may be rounded to bfloat16.
RULES = Rules(tolerances={0: 0.02})


def reference(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: float,
    logit_bias: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    link, texts = Link(group), text_features
    total = wide(image_features.new_zeros(()))
    for step in range(link.size):
        texts = link.shift(texts) if step else texts
        z = logit_scale * image_features @ texts.T + logit_bias
        if not step:
            z.diagonal().neg_()
        total += functional.softplus(z).sum()
    return (total / len(image_features)).to(image_features.dtype)


def inputs(draw: Draw) -> tuple[Any, ...]:
    rows, width = draw.pick(tiny=(20, 40), realistic=(4096, 1152))
    # All rows lean one way, as far as the seed says. So other ranks' texts make much of the loss.
    direction = draw.normal(width, dtype=torch.float32, shared=True)
    lean = direction * (0.4 + draw.integers(100, shared=True) / 100)
    images, texts = (functional.normalize(draw.normal(rows, width) + lean).bfloat16() for _ in range(2))
    return images, texts, 10.0, -3.0, None
