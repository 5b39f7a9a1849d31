"""Losses and log-probabilities from logits whose vocabulary is split over ranks."""

from narrowgauge.vocab.api import cross_entropy, log_probs

__all__ = ["cross_entropy", "log_probs"]
