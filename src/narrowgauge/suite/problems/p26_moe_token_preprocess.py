"""Work out the sizes of an expert-parallel exchange, without leaving the device.

`expert_mask` is (E, k, T) in float32, and one-hot along its first dimension: it says which of the E =
`num_experts` experts each of a token's k slots names. A token that names an expert twice counts twice. Rank d
of the W in `group` (None for all ranks) owns the L = E / W experts from d L on. With C[j, e] for the slots of
rank j that name expert e, rank r returns:

0. `input_splits`, (W,) in int64: the slots that it sends to each rank.
1. `output_splits`, (W,) in int64: the slots that it receives from each rank.
2. `per_local_expert`, (W, L) in the mask's dtype: the columns of C for its own experts.
3. `sum_per_local_expert`, (L,) in the mask's dtype: the sums of those columns.

All four are tensors on the mask's device. Nothing may be copied to the host.
"""

import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

RULES = Rules(stays_on_device=True)


def reference(
    expert_mask: Tensor, num_experts: int, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, ...]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    own = expert_mask.sum((1, 2)).long()
    counts = own.new_empty(ranks * num_experts)
    dist.all_gather_into_tensor(counts, own, group=group)
    arriving = counts.view(ranks, ranks, -1)[:, rank]
    dtype = expert_mask.dtype
    return own.view(ranks, -1).sum(1), arriving.sum(1), arriving.to(dtype), arriving.sum(0).to(dtype)


def inputs(draw: Draw) -> tuple[Tensor, int, None]:
    local, top_k, tokens = draw.pick(tiny=(5, 2, 1100), realistic=(128 // draw.ranks, 8, 16384))
    experts = local * draw.ranks
    favour = draw.normal(experts).float().exp()
    ids = favour.multinomial(top_k * tokens, replacement=True, generator=draw.generator())
    return favour.new_zeros(experts, top_k, tokens).scatter_(0, ids.view(1, top_k, tokens), 1), experts, None
