"""The passes in plain PyTorch. `passes.Passes` says what each does."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowgauge.comm import faults
from narrowgauge.vocab.passes import HEADER, TARGET


def local_max_sum(logits: Tensor, target: Tensor, first: int, threshold: Tensor | None) -> Tensor:
    rows = _widen(logits)
    kept = rows if threshold is None else rows.masked_fill(rows < threshold[:, None], -math.inf)
    row_max = kept.amax(1, keepdim=True)
    weight = (kept - row_max.masked_fill(row_max == -math.inf, 0)).exp().sum(1, keepdim=True)
    return _pack_stats(rows, target, first, weight, row_max)


def local_top_k(logits: Tensor, target: Tensor, first: int, k: int) -> Tensor:
    rows = _widen(logits).nan_to_num(math.inf, math.inf, -math.inf)
    values = F.pad(rows, (0, max(k - rows.shape[1], 0)), value=-math.inf).topk(k).values
    weight = (rows >= values[:, -1:]).sum(1, keepdim=True).sub(k - 1).clamp(min=1)
    return _pack_stats(rows, target, first, weight.float(), values)


def compare_targets(stats: Tensor, state: Tensor | None) -> Tensor:
    targets = stats.view(torch.int32)[..., TARGET]
    rank, token = (torch.arange(size, device=stats.device) for size in targets.shape)
    words = (rank[:, None] << faults.TOKEN_BITS) + token + (faults.TARGETS << faults.KIND_SHIFT)
    return words.masked_fill(targets == targets[0], 0).amax()


def merge(
    stats: Tensor,
    fault: Tensor | None,
    target: Tensor,
    width: int,
    threshold: Tensor | None,
    top_k: int,
    top_p: float,
) -> tuple[Tensor, Tensor]:
    picked, widths, weight, _ = stats[..., :HEADER].unbind(2)
    values = stats[..., HEADER:]
    weights = F.pad(weight[..., None], (values.shape[2] - 1, 0), value=1)
    values, order = values.transpose(0, 1).flatten(1).sort(descending=True)
    row_max = values[:, 0]
    mass = weights.transpose(0, 1).flatten(1).gather(1, order) * (values - row_max[:, None]).exp()
    if top_k:
        threshold = values[:, top_k - 1]
    elif threshold is None:
        threshold = torch.full_like(row_max, -math.inf)
    if top_p < 1:
        running = mass.masked_fill(values < threshold[:, None], 0).cumsum(1)
        last = (running < top_p * running[:, -1:]).sum(1, keepdim=True)
        threshold = values.gather(1, last)[:, 0]
    is_agreed = (widths == float(width)).all(0)
    if fault is not None:
        is_agreed &= fault == 0
    is_valid = (target >= 0) & (target.long() < width * len(stats)) & is_agreed
    log_sum = mass.masked_fill(values < threshold[:, None], 0).sum(1).log().where(is_valid, math.nan)
    logit = picked.sum(0)
    log_prob = logit.masked_fill(logit < threshold, -math.inf) - row_max - log_sum
    return log_prob, torch.stack([row_max, log_sum, threshold.where(is_agreed, math.nan)])


def histogram(logits: Tensor, pivots: Tensor, row_max: Tensor | None) -> Tensor:
    rows = _widen(logits)
    mass = torch.ones_like(rows) if row_max is None else (rows - row_max[:, None]).exp()
    acc = [mass.where(rows >= pivot[:, None], 0).sum(1, dtype=torch.float64) for pivot in pivots.T]
    return torch.stack(acc, 1)


def backward(logits: Tensor, target: Tensor, first: int, softmax: Tensor, grad: Tensor, out: Tensor) -> None:
    rows, (row_max, log_sum, threshold) = _widen(logits), softmax[..., None]
    is_target = torch.arange(first, first + rows.shape[1], device=rows.device) == target[:, None]
    slope = (is_target.float() - (rows - row_max - log_sum).exp()).masked_fill(rows < threshold, 0)
    scale = grad[:, None].masked_fill(log_sum.isnan(), math.nan)
    out.copy_((slope * scale).masked_fill_(grad[:, None] == 0, 0).view(out.shape))


def _widen(logits: Tensor) -> Tensor:
    # Contiguous, so that the order of the sums does not depend on the strides.
    return logits.flatten(0, 1).float().contiguous()


def _pack_stats(rows: Tensor, target: Tensor, first: int, weight: Tensor, values: Tensor) -> Tensor:
    column = target[:, None].long() - first
    inside = column.clamp(0, rows.shape[1] - 1)
    picked = rows.gather(1, inside).where(column == inside, 0)
    bits = target[:, None].clamp(-(2**31), 2**31 - 1).int().view(torch.float32)
    return torch.cat([picked, torch.full_like(picked, rows.shape[1]), weight, bits, values], 1)
