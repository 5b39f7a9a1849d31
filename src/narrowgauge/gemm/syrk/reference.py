"""SYRK in plain PyTorch."""

import torch
from torch import Tensor

from narrowgauge.gemm.syrk import SyrkArgs


def triangular(args: SyrkArgs, out: Tensor) -> None:
    with torch.autocast(out.device.type, enabled=False):
        total = args.a.float() @ args.b.float().mT * args.alpha
    if args.c is not None:
        total += args.c.float() * args.beta
    total.diagonal(0, 1, 2).add_(args.diagonal)
    lower = torch.ones(out.shape[1:], dtype=torch.bool, device=out.device).tril()
    out.copy_(torch.where(lower, total, total.mT))
