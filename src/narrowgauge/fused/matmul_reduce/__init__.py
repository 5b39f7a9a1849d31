"""GEMM + reduce-scatter or all-reduce, overlapped tile by tile.

Block b computes the same tiles on every rank, one for each step of its channel, and writes each to its
staging buffer. A tile's 128 rows are strips, one from each rank's shard of the rows, so that after the
barrier every rank has as much to reduce. With four ranks and shards of 1,000 rows, the second tile row holds:

    tile rows 0-31     rows 32-63       reduced by rank 0
    tile rows 32-63    rows 1032-1063   reduced by rank 1
    tile rows 64-95    rows 2032-2063   reduced by rank 2
    tile rows 96-127   rows 3032-3063   reduced by rank 3

For an all-reduce, a rank leaves its reduced strip in its next buffer, and the others gather it a step later.
"""

from torch import Tensor

from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.comm.traffic import bytes_leaving


def count_bytes(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor, tag: int) -> int:
    name = "all_reduce" if len(out) == len(a) else "reduce_scatter"
    return bytes_leaving(name, len(a) * b.shape[1] * a.itemsize, transport.ranks)
