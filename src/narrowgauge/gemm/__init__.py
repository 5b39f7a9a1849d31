"""Grouped GEMMs."""

from narrowgauge.gemm.api import RECIPES, grouped_mm, linear, scaled_grouped_mm, warm_up

__all__ = ["RECIPES", "grouped_mm", "linear", "scaled_grouped_mm", "warm_up"]
