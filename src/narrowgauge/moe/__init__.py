"""Mixture-of-experts layers. The names below are public, and the submodules are not."""

from narrowgauge.gemm.weights import cast_weights
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.api import experts, sorted_experts
from narrowgauge.moe.balancing import load_balancing_loss
from narrowgauge.moe.layer import MoE
from narrowgauge.moe.parallel.api import Dispatched, combine, dispatch

__all__ = [
    "Activation",
    "Dispatched",
    "MoE",
    "cast_weights",
    "combine",
    "dispatch",
    "experts",
    "load_balancing_loss",
    "sorted_experts",
]
