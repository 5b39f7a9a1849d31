"""The texts are gathered once, and the loss is the GEMM's epilogue."""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p58_openclip_contrastive_loss import reference
from narrowgauge.suite.solutions._link import Kernels
from narrowgauge.suite.solutions._transport import has_kernels


def solution(
    image_features: Tensor,
    text_features: Tensor,
    logit_scale: float,
    logit_bias: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    if not has_kernels(image_features):
        return reference(image_features, text_features, logit_scale, logit_bias, group)
    from narrowgauge.suite.solutions._reductions import pair_losses

    link, rows = Kernels(group), len(image_features)
    total = pair_losses(image_features, link.join(text_features), link.rank * rows, logit_scale, logit_bias)
    return (total / rows).to(image_features.dtype)
