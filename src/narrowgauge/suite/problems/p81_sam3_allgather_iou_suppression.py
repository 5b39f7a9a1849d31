"""Gather tracked objects' masks, and suppress those that overlap one that was hidden less recently.

Rank r of `group` has `num_obj_per_gpu[r]` masks of (height, width), and as many scores, in bfloat16. Joined,
they are n objects. t = `last_occluded`, (n,), is the same on all ranks. An object's area is where its mask
exceeds 0, and `IoU = intersection / max(union, 1)`. Object i is suppressed if some j has an IoU with it of at
least `iou_threshold`, `t[j] > -1`, and `t[i] > t[j]`, or under `reverse` `t[i] < t[j]`. A suppressed object
still suppresses others.

Every rank returns all masks in float32, with the suppressed ones filled with -10; all scores in float32; and
which are suppressed, as booleans.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link, wide

RULES = Rules(tolerances={0: 0.0, 1: 0.0})


def reference(
    low_res_masks_local: Tensor,
    obj_scores_local: Tensor,
    num_obj_per_gpu: list[int],
    last_occluded: Tensor,
    iou_threshold: float = 0.7,
    reverse: bool = False,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    masks, scores = (
        wide(Link(group).join_rows(x, num_obj_per_gpu)) for x in (low_res_masks_local, obj_scores_local)
    )
    areas = (masks > 0).flatten(1)
    is_suppressed = suppress((areas[:, None] & areas).sum(2), last_occluded, iou_threshold, reverse)
    return masks.masked_fill(is_suppressed[:, None, None], -10), scores, is_suppressed


def suppress(intersections: Tensor, t: Tensor, threshold: float, reverse: bool) -> Tensor:
    areas = intersections.diagonal()
    overlaps = intersections / (areas[:, None] + areas - intersections).clamp(min=1) >= threshold
    return (overlaps & (t > -1) & (t[:, None] < t if reverse else t[:, None] > t)).any(1)


def inputs(draw: Draw) -> tuple[Any, ...]:
    objects, side = draw.pick(tiny=(4, 24), realistic=(32, 256))
    counts = [objects + rank % 3 for rank in range(draw.ranks)]
    # An object fills one of a few bands, but for some specks. So an IoU is near 0 or near 1.
    bands = draw.integers(4, counts[draw.rank], 1, 1)
    is_inside = torch.arange(side, device=draw.device)[:, None] * 4 // side == bands
    is_inside = is_inside ^ (draw.integers(200, len(bands), side, side) == 0)
    masks = (0.5 + draw.normal(*is_inside.shape).abs()) * (2 * is_inside - 1)
    last_occluded = draw.integers(6, sum(counts), shared=True) - 1
    return masks, draw.normal(len(bands)), counts, last_occluded, 0.7, False, None
