"""Hopper runs the portable kernels, which are bound by memory."""

from narrowgauge.gemm.lora.portable import factor_gradient, shrink

__all__ = ["factor_gradient", "shrink"]
