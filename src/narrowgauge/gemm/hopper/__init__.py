"""The GEMMs on Hopper: persistent, warp-specialized Gluon kernels."""

from narrowgauge.gemm.group_sums import sum_groups
from narrowgauge.gemm.hopper.launchers import decline, gemm

__all__ = ["decline", "gemm", "sum_groups"]
