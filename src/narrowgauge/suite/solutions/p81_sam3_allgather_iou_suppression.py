"""All intersections are one GEMM of zeros and ones."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p81_sam3_allgather_iou_suppression import suppress
from narrowgauge.suite.solutions._link import Kernels


def solution(
    low_res_masks_local: Tensor,
    obj_scores_local: Tensor,
    num_obj_per_gpu: list[int],
    last_occluded: Tensor,
    iou_threshold: float = 0.7,
    reverse: bool = False,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    masks, scores = (
        Kernels(group).join_rows(x, num_obj_per_gpu).to(torch.float32, copy=True)
        for x in (low_res_masks_local, obj_scores_local)
    )
    areas = (masks > 0).flatten(1).float()
    is_suppressed = suppress(areas @ areas.T, last_occluded, iou_threshold, reverse)
    return masks.masked_fill_(is_suppressed[:, None, None], -10), scores, is_suppressed
