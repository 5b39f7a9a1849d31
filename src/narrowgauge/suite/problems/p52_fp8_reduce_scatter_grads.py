"""A reduce-scatter that averages gradients, with only FP8 codes and their scales on the link.

Each of W ranks holds x = `flat_grads`, (W * P,).
A rank drops the first entry of its `amax_history`, (L,), and appends `max|x|`. Its scale is
`s = max(max(new history), 1e-12) / 448`, in float32; ranks do not share a scale. Its codes are `q = x / s`,
computed in float32 and rounded to the nearest float8_e4m3fn, ties to even.

Rank r returns the r-th of W equal slices of the mean over ranks of `q * s`, (P,), and its new history. The
products and their sum are float32, and only the mean is rounded. A rank's own slice is quantized like the
others. All tensors are bfloat16. On average, a rank may send each other rank 1.3 times the bytes of P codes
and a scale.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._delayed_scaling import cast, draw_tensor_and_history, pack, unpack
from narrowgauge.suite.problems._joins import swapped


def reference(flat_grads: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale, history = cast(flat_grads, amax_history)
    received = swapped(pack(codes.view(dist.get_world_size(), -1), scale))
    return unpack(received).mean(0).to(flat_grads.dtype), history


def _formula(flat_grads: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale, history = cast(flat_grads, amax_history)
    total, ranks = codes.double() * scale, dist.get_world_size()
    dist.all_reduce(total)
    return total.chunk(ranks)[dist.get_rank()] / ranks, history


RULES = Rules(truth=_formula, wire_bytes=lambda ranks, x, _: int(1.3 * (ranks - 1) * (len(x) // ranks + 4)))


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    return draw_tensor_and_history(draw, draw.ranks * draw.pick(tiny=10100, realistic=2**23))
