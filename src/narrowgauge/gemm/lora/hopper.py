"""Hopper runs the portable kernels, which are bound by memory."""

from narrowgauge.gemm.lora.portable import dense_gradient, factor_gradient, shrink

__all__ = ["dense_gradient", "factor_gradient", "shrink"]
