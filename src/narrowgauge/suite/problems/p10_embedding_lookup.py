"""Look rows up in an embedding table that is sharded by rows.

Each rank holds `local_shard`, (n, D) in bfloat16, so row i of the table is on rank `i // n`. `indices` is
one-dimensional, in int64, and its length differs by rank. A rank returns the rows that it names, in the order
asked. (ParallelKernelBench's reference leaves them sorted by owner.)
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link
from narrowgauge.suite.problems._tables import fetch

RULES = Rules(tolerances={0: 0.0})


def reference(indices: Tensor, local_shard: Tensor) -> Tensor:
    return fetch(Link(), local_shard, indices, len(local_shard))


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    rows, width, ids = draw.pick(tiny=(50, 20, 70), realistic=(2**20, 256, 2**17))
    return draw.integers(rows * draw.ranks, ids + 16 * draw.rank), draw.normal(rows, width)
