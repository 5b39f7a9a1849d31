"""Casts to narrow formats."""

from narrowgauge.quant.api import quantize

__all__ = ["quantize"]
