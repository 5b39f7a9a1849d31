"""The order of an expert exchange's runs, worked out on the device."""

import torch
from torch import Tensor


def transpose_runs(rows: Tensor, counts: Tensor) -> Tensor:
    if 1 in counts.shape:
        return rows
    counts = counts.to(rows.device, torch.int64)
    # In the new order: each run's length, and where it ended in the old one.
    lengths = counts.T.flatten()
    ends = counts.flatten().cumsum(0).view(counts.shape).T.flatten()
    shifts = (ends - lengths.cumsum(0)).repeat_interleave(lengths, output_size=len(rows))
    return rows.index_select(0, shifts + torch.arange(len(rows), device=rows.device))
