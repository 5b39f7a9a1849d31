"""Muon, gradient clipping and a sharded Adam step. The names below are public, and the submodules are not."""

from narrowgauge.optim.adam import adam_all_gather
from narrowgauge.optim.api import newton_schulz
from narrowgauge.optim.clipping import clip_grad_norm_
from narrowgauge.optim.groups import param_groups
from narrowgauge.optim.muon import Muon

__all__ = ["Muon", "adam_all_gather", "clip_grad_norm_", "newton_schulz", "param_groups"]
