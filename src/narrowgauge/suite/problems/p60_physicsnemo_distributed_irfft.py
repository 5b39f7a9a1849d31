"""The inverse of problem 59: from a sharded half spectrum to a sharded real field.

x, in complex64, is this rank's part of X along `dim[0]`. X has H rows there, and K bins along `dim[1]`, the
last dimension. It is extended to `s[1]` bins by `X[i, k] = conj(X[-i % H, s[1] - k])`. The field is the real
part of `ifft2` of that, at the lengths s. Rank r of the W in `group` returns the r-th of W equal parts along
`dim[1]`, in float32.

None for s means `(H, 2 * (K - 1))`. (ParallelKernelBench's reference then takes a rank's rows for H, and
crops the rest.)
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(
    x: Tensor,
    s: Sequence[int] | None,
    dim: Sequence[int],
    norm: str = "ortho",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return invert(Link(group), x, s, dim, norm)


def invert(link: Link, x: Tensor, s: Sequence[int] | None, dim: Sequence[int], norm: str) -> Tensor:
    half, bins = link.join(x, dim[0]), x.shape[-1]
    s = s or (half.shape[dim[0]], 2 * (bins - 1))
    mirrored = half[..., 1 : max(s[1] - bins + 1, 1)].flip(*dim).roll(1, dim[0]).conj()
    field = torch.fft.ifft2(torch.cat([half, mirrored], -1), s, dim, norm).real
    return field.chunk(link.size, -1)[link.rank].contiguous()


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, rows, columns = draw.pick(tiny=(3, 5, 6), realistic=(20, 720 // draw.ranks, 1440 // draw.ranks))
    s = (rows * draw.ranks, columns * draw.ranks)
    spectrum = torch.fft.rfft2(draw.normal(2, batch, *s, dtype=torch.float32, shared=True), norm="ortho")
    return spectrum.chunk(draw.ranks, 2)[draw.rank].contiguous(), s, (-2, -1), "ortho", None
