"""The microscaled cast and its inverse, on any back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.operand import Operand
from narrowgauge.quant.stacks import is_column_major


class Job(NamedTuple):
    """Read a matrix, or a stack of them, once, and cast it into `rows` and its transpose into `columns`."""

    x: Tensor
    rows: Operand | None
    columns: Operand | None
    rule: str
    via: torch.dtype  # rounded to first, which stands in for autocast's copy
    offs: Tensor | None = None  # groups of rows in one matrix; the tail counts as zeros
    padded_ends: Tensor | None = None  # receives the groups' ends in `columns`, or without those in `rows`
    given: Tensor | None = None  # NVFP4's scale for each matrix or group, unless it is to be computed
    given_as: str = "encode_scale"  # or "decode_scale", or "amax" once computed

    @property
    def target(self) -> Operand:
        """The two targets share a format and a layout. Only this one receives the decode scales."""
        return self.rows or self.columns  # type: ignore[return-value]


# What a group without elements has for the bits of its largest magnitude.
NO_AMAX = -1


def cast_micro(job: Job, backend: str) -> None:
    if job.offs is None and is_column_major(job.x):
        job = job._replace(x=job.x.mT, rows=job.columns, columns=job.rows)
    module = implementation("narrowgauge.quant.micro", backend if job.x.numel() else "reference")
    if job.given is None and (decode_scale := job.target.decode_scale) is not None:
        amax = decode_scale.new_full((decode_scale.numel(),), NO_AMAX, dtype=torch.int32)
        module.find_amax(job.x, job.offs, job.via, amax)
        job = job._replace(given=amax, given_as="amax")
    module.cast(job)


def decode_micro(
    cast: Operand,
    shape: tuple[int, ...],
    dim: int,
    offs: Tensor | None,
    backend: str,
    row_scales: Tensor | None = None,
) -> Tensor:
    """Undo a cast along `dim` of a tensor of `shape`, into bfloat16, where the values are exact.

    They would not be with the tensor-wide scale in them. `row_scales` receives it, for each row.
    """
    out = cast.data.new_empty(shape, dtype=torch.bfloat16)
    module = implementation("narrowgauge.quant.micro", backend if out.numel() else "reference")
    module.decode(cast, dim, offs, out, row_scales)
    return out
