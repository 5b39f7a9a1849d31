"""Hopper runs the portable kernel."""

from narrowgauge.quant.frozen.portable import decode, fold

__all__ = ["decode", "fold"]
