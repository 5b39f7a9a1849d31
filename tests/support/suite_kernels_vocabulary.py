"""Every kernel of `ng.vocab`, at a realistic width, for compiling without a GPU."""

import torch

import narrowgauge as ng
from narrowgauge.vocab.ops import float32_gradient


def launch_all(group):
    logits = torch.empty(2, 2, 128256 // group.size(), dtype=torch.bfloat16)
    target = torch.zeros(2, 2, dtype=torch.int64)
    ng.vocab.log_probs(logits, target, top_k=2000, top_p=0.95, group=group)
    float32_gradient(logits, target, torch.ones(2, 2), 10, 0.95, group)
