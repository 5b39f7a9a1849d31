"""The GEMMs on Hopper: persistent, warp-specialized Gluon kernels. `Products` describes each function."""

from narrowgauge.gemm.group_sums import sum_groups
from narrowgauge.gemm.hopper.launchers import bf16_mm, bf16_weight_grad, fp8_mm, fp8_weight_grad

__all__ = ["bf16_mm", "bf16_weight_grad", "fp8_mm", "fp8_weight_grad", "sum_groups"]
