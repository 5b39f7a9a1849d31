"""Mixture-of-experts layers. The names below are public, and the submodules are not."""

from narrowgauge.moe.api import experts
from narrowgauge.moe.balancing import load_balancing_loss
from narrowgauge.moe.layer import MoE
from narrowgauge.moe.weight_casts import cast_weights

__all__ = ["MoE", "cast_weights", "experts", "load_balancing_loss"]
