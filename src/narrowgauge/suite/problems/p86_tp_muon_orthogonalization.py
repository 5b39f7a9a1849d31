"""Muon's Newton-Schulz iteration on a matrix that is sharded.

Each rank of `group` (None for all) holds x, its bfloat16 shard of a matrix that is cut along
`partition_dim`, 0 or 1. Let X be that matrix, transposed if need be so that its columns are what is cut.
Divide X by its Frobenius norm, or by 1e-7 if that is larger. Then `steps` times, with `G = X @ X.T`, set
`X = a * X + (b * G + c * G @ G) @ X`. The (a, b, c) of each step cycle through
`COEFFICIENTS[coefficient_type]`. Each rank returns its shard of the result, in x's shape and dtype. X need
not move: only the sum of its squares, and G in each step, are all-reduced.

The reference iterates in float32. Optimizers iterate in bfloat16, and a solution may too: its error may be
3% of the result's norm. X's singular values span three decades, so every step counts.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules

COEFFICIENTS = {
    "simple": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
RULES = Rules(tolerances={0: 0.03})


def reference(
    x: Tensor,
    steps: int = 5,
    coefficient_type: str = "quintic",
    partition_dim: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    X = (x if partition_dim == 1 else x.T).to(torch.promote_types(x.dtype, torch.float32))
    squares = X.square().sum()
    dist.all_reduce(squares, group=group)
    X = X / squares.sqrt().clamp(min=1e-7)
    triples = COEFFICIENTS[coefficient_type]
    for step in range(steps):
        a, b, c = triples[step % len(triples)]
        G = X @ X.T
        dist.all_reduce(G, group=group)
        X = torch.addmm(X, torch.addmm(G, G, G, beta=b, alpha=c), X, beta=a)
    return (X if partition_dim == 1 else X.T).to(x.dtype)


def inputs(draw: Draw) -> tuple[Tensor, int, str, int, None]:
    rows, columns = draw.pick(tiny=(72, 200), realistic=(1024, 2048))
    # With rows of one size the iteration would settle early, and four steps could pass for five.
    order = torch.randperm(rows, generator=draw.generator(shared=True), device=draw.device)
    sizes = 1e-3 ** (order[:, None] / rows)
    return (draw.normal(rows, columns) * sizes).bfloat16(), 5, "quintic", 1, None
