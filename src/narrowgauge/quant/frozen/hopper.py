"""Hopper runs the portable kernels."""

from narrowgauge.quant.frozen.portable import decode, fold, round_and_fold

__all__ = ["decode", "fold", "round_and_fold"]
