"""The public functions and their checks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from narrowgauge.core.errors import check_device, check_integer, check_number, check_tensor
from narrowgauge.vocab import ops


def cross_entropy(
    logits: Tensor, target: Tensor, *, group: ProcessGroup | None = None, ignore_index: int = -100
) -> Tensor:
    """Each token's loss, in float32 and the same on every rank.

    The gradient is this rank's slice of that of one loss, which every rank must compute alike.

    Args:
        logits: (..., V / ranks), this rank's slice of the vocabulary. bfloat16, float16 or float32.
        target: (...), int32 or int64. One outside the vocabulary gives NaN. Ranks whose targets differ are a
            fault of the group: every result is NaN, and `ng.comm.CommError` is raised.
        group: A ProcessGroup. By default all ranks, or this process alone without torch.distributed.
        ignore_index: A target whose loss and gradient are zero, whatever its row of logits holds.
    """
    _check_tensors(logits, target)
    check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1)
    return ops.cross_entropy(logits, target, ignore_index, group)


def log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The log-probability of each target among the logits that the filters keep, or -inf if they drop it.

    Equal logits are kept or dropped together. The other arguments, the result and the gradient are as in
    `cross_entropy`.

    Args:
        top_k: Keep the logits that are at least the k-th largest. None and 0 keep all.
        top_p: Of those, keep the largest, and each one whose larger logits total less than this probability.
    """
    _check_tensors(logits, target)
    if top_k is not None:
        check_integer("top_k", top_k, 0)
    check_number("top_p", top_p, 0, 1)
    return ops.log_probs(logits, target, min(int(top_k or 0), 2**62), float(top_p), group)


def _check_tensors(logits: Tensor, target: Tensor) -> None:
    check_tensor("logits", logits)
    check_tensor("target", target, [torch.int32, torch.int64])
    check_device("target", target, logits.device)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape (..., V) with V at least 1; got {tuple(logits.shape)}")
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"target must have one entry for each row of logits, {tuple(logits.shape[:-1])}; "
            f"got {tuple(target.shape)}"
        )
