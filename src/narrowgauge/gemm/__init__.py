"""Grouped matrix products."""

from narrowgauge.gemm.api import RECIPES, grouped_mm, linear, scaled_grouped_mm, warm_up
from narrowgauge.gemm.symmetric.api import syrk

__all__ = ["RECIPES", "grouped_mm", "linear", "scaled_grouped_mm", "syrk", "warm_up"]
