"""The kernels in portable Triton. `Kernels` describes each function."""

from narrowgauge.moe.kernels.activation import activate, activate_backward, add_terms, bias_backward
from narrowgauge.moe.kernels.gathers import (
    clear_rows,
    clear_tail,
    gather_blockwise,
    gather_rows,
    scatter_rows,
    sum_rows,
    sum_slots,
)
from narrowgauge.moe.kernels.sorting import sort_slots, sort_weights, unsort_weights

__all__ = [
    "activate",
    "activate_backward",
    "add_terms",
    "bias_backward",
    "clear_rows",
    "clear_tail",
    "gather_blockwise",
    "gather_rows",
    "scatter_rows",
    "sort_slots",
    "sort_weights",
    "sum_rows",
    "sum_slots",
    "unsort_weights",
]
