"""The microscaled cast and its inverse, on any back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.operand import Operand, as_bf16
from narrowgauge.quant.stacks import is_column_major
from narrowgauge.runtime.op import SHAPES_ONLY


class Job(NamedTuple):
    """Read a matrix or a stack once, and cast it into `rowwise` and its transpose into `colwise`."""

    x: Tensor
    rowwise: Operand | None
    colwise: Operand | None
    rule: str
    via: torch.dtype  # rounded to first, which stands in for autocast's copy
    offs: Tensor | None = None  # groups of rows in one matrix; the tail counts as zeros
    padded_ends: Tensor | None = None  # receives the groups' ends in `colwise`, or without those in `rowwise`
    given: Tensor | None = None  # NVFP4's scale for each matrix or group, unless it is to be computed
    given_as: str = "encode_scale"  # or "decode_scale", or "amax" once computed
    per_row: bool = False  # that scale is computed for each row of `rowwise`
    seed: Tensor | None = None  # of stochastic rounding

    @property
    def target(self) -> Operand:
        """The two targets share a format and a layout. Only this one receives the decode scales."""
        return self.rowwise or self.colwise  # type: ignore[return-value]


# What a group without elements has for the bits of its largest magnitude.
NO_AMAX = -1
# `normalize_rows` gives each row's largest magnitude this exponent, unless it is less than 2^-107.
ROW_EXPONENT, LEAST_BIASED_EXPONENT = 10, 20
ROW_BOUND = (127 + ROW_EXPONENT + 1) << 23  # the bits of the power of two above that


def cast_micro(job: Job, backend: str) -> None:
    if backend == SHAPES_ONLY:
        return
    if job.offs is None and not job.per_row and is_column_major(job.x):
        job = job._replace(x=job.x.mT, rowwise=job.colwise, colwise=job.rowwise)
    module = implementation("narrowgauge.quant.micro", backend if job.x.numel() else "reference")
    if job.given is None and (decode_scale := job.target.decode_scale) is not None:
        amax = decode_scale.new_full((decode_scale.numel(),), NO_AMAX, dtype=torch.int32)
        module.find_amax(job.x, job.offs, job.via, amax, job.per_row)
        job = job._replace(given=amax, given_as="amax")
    module.cast(job)


def normalize_rows(x: Tensor, via: torch.dtype, groups: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Divide each row by a power of two, which rounds nothing, so that one NVFP4 second scale suits all.

    Returns the rows, those powers, and a bound on the rows' magnitudes for each group, as `Job.given`'s amax.
    """
    out, row_scale = x.new_empty(x.shape, dtype=via), x.new_empty(x.shape[0], dtype=torch.float32)
    implementation("narrowgauge.quant.micro", backend).normalize_rows(x, out, row_scale)
    return out, row_scale, x.new_full((groups,), ROW_BOUND, dtype=torch.int32)


def round_to_nvfp4(x: Tensor, rule: str, via: torch.dtype, groups: int | None, backend: str) -> Operand:
    """Its values in bfloat16, and their second scales. x is rows in so many groups, or else weights.

    Each row is rounded as by `normalize_rows`, and keeps its power of two.
    """
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    decode_scale = x.new_empty(x.shape[0] if groups is None else groups, dtype=torch.float32)
    module = implementation("narrowgauge.quant.micro", backend)
    if groups is not None:
        module.round_rows(x, rule, out, decode_scale)
    elif x.numel():
        amax = x.new_full((x.shape[0],), NO_AMAX, dtype=torch.int32)
        module.find_amax(x, None, via, amax, False)
        module.round_weights(x, amax, rule, via, out, decode_scale)
    else:
        decode_scale.fill_(1)
    return as_bf16(out, decode_scale)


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
    if out.numel():
        implementation("narrowgauge.quant.micro", backend).decode(cast, dim, offs, out, row_scales)
    elif row_scales is not None:
        row_scales.fill_(1)
    return out
