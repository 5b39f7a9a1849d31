"""Collectives fused with the GEMMs and norms around them."""

from narrowgauge.fused.api import (
    all_gather_matmul,
    all_reduce_bias,
    all_reduce_rms_norm,
    matmul_all_reduce,
    matmul_reduce_scatter,
    reduce_scatter_rms_norm,
)

__all__ = [
    "all_gather_matmul",
    "all_reduce_bias",
    "all_reduce_rms_norm",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "reduce_scatter_rms_norm",
]
