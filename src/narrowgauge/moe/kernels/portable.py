"""The passes in portable Triton. `Kernels` describes each function."""

import functools

from narrowgauge.moe.kernels import two_passes
from narrowgauge.moe.kernels.activation import swiglu, swiglu_backward, swiglu_fp8
from narrowgauge.moe.kernels.gathers import clear_rows, gather_panels, gather_rows, sum_rows
from narrowgauge.moe.kernels.sorting import sort_slots, sort_weights, unsort_weights

__all__ = [
    "clear_rows",
    "gather_panels",
    "gather_rows",
    "sort_slots",
    "sort_weights",
    "sum_rows",
    "swiglu",
    "swiglu_backward",
    "swiglu_fp8",
    "unsort_weights",
]

swiglu_backward_fp8 = functools.partial(two_passes.swiglu_backward_fp8, "triton")
