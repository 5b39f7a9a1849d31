"""The two-dimensional Fourier transform of a real field that is sharded.

x, in float32, is this rank's part of the field along `dim[1]`. The lengths s are the whole field's, which
they crop or pad with zeros; None in s means the field's own. The W ranks of `group` divide `s[0]`. Rank r
returns the r-th of W equal parts, along `dim[0]`, of `rfft2(field, s, dim, norm)`, in complex64.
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
    s: Sequence[int | None],
    dim: Sequence[int],
    norm: str = "ortho",
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    return transform(Link(group), x, s, dim, norm)


def transform(link: Link, x: Tensor, s: Sequence[int | None], dim: Sequence[int], norm: str) -> Tensor:
    rows = link.swap(torch.fft.fft(x, s[0], dim[0], norm), dim[0], dim[1])
    spectrum = torch.fft.fft(rows, s[1], dim[1], norm)
    return spectrum.narrow(dim[1], 0, spectrum.shape[dim[1]] // 2 + 1).contiguous()


def inputs(draw: Draw) -> tuple[Any, ...]:
    batch, rows, columns = draw.pick(tiny=(3, 6, 5), realistic=(16, 1024 // draw.ranks, 1024 // draw.ranks))
    x = draw.normal(batch, rows * draw.ranks, columns, dtype=torch.float32)
    return x, (rows * draw.ranks, columns * draw.ranks), (1, 2), "ortho", None
