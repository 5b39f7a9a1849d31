"""Which rank orthogonalizes each matrix, and where its pieces lie in the messages, from shapes alone.

The ranks that share some matrices are `replicas` copies of a grid of holders, numbered replica by replica.
Each holder has one piece of every matrix, and sends it to the matrix's owner. For three 8x4 matrices whose
rows are sharded over two ranks:

    matrices   owner   offset in each holder's message to the owner
    0, 1       0       0, for 2 x 16 elements
    2          1       0, for 16 elements
"""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from narrowgauge.core.formats import round_up
from narrowgauge.optim.sharded.shards import ShardDims, span

# In the largest buffer of an exchange, unless one matrix for each rank takes more.
BUCKET_ELEMENTS = 2**27
# Every piece starts on 16 bytes, so that one compiled kernel serves them all.
_ALIGNMENT = 8


class Block(NamedTuple):
    """Logical matrices of one shape: the same outputs of each matrix in a parameter."""

    matrices: int
    outputs: range
    shape: tuple[int, int]  # the whole parameter's outputs and inputs
    shard_dims: tuple[ShardDims, ShardDims]  # of those two, by dimensions of the grid
    grid: tuple[int, ...]


class Piece(NamedTuple):
    """The part of each of a block's matrices that one holder has."""

    rows: slice
    columns: slice
    shape: tuple[int, int]
    local_rows: slice  # where it lies in the holder's shard


class Run(NamedTuple):
    """Consecutive matrices of one block, with one owner."""

    block: int
    start: int
    end: int
    owner: int
    offsets: tuple[int, ...]  # in the message between each holder and the owner


class Bucket(NamedTuple):
    runs: tuple[Run, ...]
    length: int  # of the longest message


@functools.cache
def pieces(block: Block) -> tuple[Piece, ...]:
    found, first, end = [], block.outputs.start, block.outputs.stop
    for coordinate in itertools.product(*map(range, block.grid)):
        held, columns = (
            span(n, shard_dims, block.grid, coordinate)
            for n, shard_dims in zip(block.shape, block.shard_dims, strict=True)
        )
        start = max(held.start, first)
        stop = max(min(held.stop, end), start)
        found.append(
            Piece(
                slice(start - first, stop - first),
                slice(columns.start, columns.stop),
                (stop - start, len(columns)),
                slice(start - held.start, stop - held.start),
            )
        )
    return tuple(found)


@functools.cache
def count_holders(block: Block) -> int:
    return sum(all(piece.shape) for piece in pieces(block))


def cost(block: Block) -> int:
    """Multiply-adds in one step on one matrix, twice over: two of the three GEMMs are SYRKs."""
    short, long = sorted((len(block.outputs), block.shape[1]))
    return short * short * (3 * long + short)


@functools.lru_cache(maxsize=64)
def plan_buckets(blocks: tuple[Block, ...], replicas: int, most_elements: int) -> tuple[Bucket, ...]:
    """The costliest matrix first, each to the rank with the least work. Each bucket is one exchange."""
    ranks = replicas * math.prod(blocks[0].grid)
    waiting = collections.deque(
        index
        for index in sorted(range(len(blocks)), key=lambda index: -cost(blocks[index]))
        for _ in range(blocks[index].matrices)
    )
    done: collections.Counter[int] = collections.Counter()
    buckets = []
    while waiting:
        shares = collections.Counter(_fill(blocks, waiting, ranks, most_elements // ranks))
        ends = [(0,) * (ranks // replicas)] * ranks
        runs = []
        for (index, owner), count in shares.items():
            runs.append(Run(index, done[index], done[index] + count, owner, ends[owner]))
            done[index] += count
            ends[owner] = _extended(ends[owner], blocks[index], count)
        buckets.append(Bucket(tuple(runs), max(map(max, ends))))
    return tuple(buckets)


def _fill(
    blocks: tuple[Block, ...], waiting: collections.deque[int], ranks: int, room: int
) -> Iterator[tuple[int, int]]:
    """Take one bucket's matrices, and yield the block and owner of each."""
    loads = [(0, owner, (0,) * math.prod(blocks[0].grid)) for owner in range(ranks)]
    while waiting:
        (load, owner, ends), block = loads[0], blocks[waiting[0]]
        ends = _extended(ends, block, 1)
        if load and max(ends) > room:
            return
        room = max(room, *ends)
        heapq.heapreplace(loads, (load + cost(block), owner, ends))
        yield waiting.popleft(), owner


def _extended(ends: tuple[int, ...], block: Block, matrices: int) -> tuple[int, ...]:
    return tuple(
        end + round_up(matrices * piece.shape[0] * piece.shape[1], _ALIGNMENT)
        for end, piece in zip(ends, pieces(block), strict=True)
    )
