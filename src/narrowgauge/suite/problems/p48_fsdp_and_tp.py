"""An MLP's forward pass under both FSDP and tensor parallelism.

The W = `n_tp * n_fsdp` ranks form a grid: a tensor group is `n_tp` consecutive ranks, which share `x_local`,
(rows, D), and an FSDP group is the ranks with the same place in those. With f = F / n_tp, `W1_shard` and
`W2_shard` are (D / n_fsdp, f), and `W3_shard` is (f, D / n_fsdp). All are bfloat16. An FSDP group's shards
join along D into W1, W2 and W3. A rank returns the sum over its tensor group of
`(silu(x @ W1) * (x @ W2)) @ W3`. The groups are made once, and not in each call.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.grids import grid
from narrowgauge.suite.problems._link import Link


def reference(
    x_local: Tensor, W1_shard: Tensor, W2_shard: Tensor, W3_shard: Tensor, n_tp: int, n_fsdp: int
) -> Tensor:
    tensor, fsdp = map(Link, grid(n_tp))
    hidden = functional.silu(x_local @ fsdp.join(W1_shard)) * (x_local @ fsdp.join(W2_shard))
    return tensor.sum(hidden @ fsdp.join(W3_shard, 1))


def inputs(draw: Draw) -> tuple[Any, ...]:
    n_tp = next((size for size in (2, 3) if draw.ranks % size == 0 and size < draw.ranks), 1)
    n_fsdp = draw.ranks // n_tp
    rows, shard, width = draw.pick(tiny=(21, 20, 36), realistic=(4096, 4096 // n_fsdp, 14336 // n_tp))
    x = draw.normal(n_fsdp, rows, shard * n_fsdp, shared=True)[draw.rank // n_tp]
    W1, W2 = (draw.normal(shard, width, scale=(shard * n_fsdp) ** -0.5) for _ in range(2))
    # Made here, so that no call has to make the groups.
    draw.grid(n_tp)
    return x, W1, W2, draw.normal(width, shard, scale=width**-0.5), n_tp, n_fsdp
