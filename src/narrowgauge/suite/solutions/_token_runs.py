"""The order of an expert exchange's runs, worked out on the device."""

import torch
from torch import Tensor


def transpose_runs(rows: Tensor, counts: Tensor) -> Tensor:
    if 1 in counts.shape:
        return rows
    counts = counts.to(rows.device, torch.int64)
    ends, moved = counts.flatten().cumsum(0).view(counts.shape).T.flatten(), counts.T.flatten()
    shifts = (ends - moved.cumsum(0)).repeat_interleave(moved, output_size=len(rows))
    return rows.index_select(0, shifts + torch.arange(len(rows), device=rows.device))
