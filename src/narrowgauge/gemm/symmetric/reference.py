"""The symmetric product in plain PyTorch."""

import torch
from torch import Tensor

from narrowgauge.gemm.symmetric import Sum


def symmetric(terms: Sum, out: Tensor) -> None:
    with torch.autocast(out.device.type, enabled=False):
        total = terms.a.float() @ terms.b.float().mT * terms.alpha
    if terms.c is not None:
        total += terms.c.float() * terms.beta
    total.diagonal(0, 1, 2).add_(terms.diagonal)
    lower = torch.ones(out.shape[1:], dtype=torch.bool, device=out.device).tril()
    out.copy_(torch.where(lower, total, total.mT))
