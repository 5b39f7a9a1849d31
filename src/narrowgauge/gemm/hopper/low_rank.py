"""`Epilogue.low_rank` as more K-blocks, in bfloat16, which borrow the main loop's pipeline stages.

`boxes` are the two factors' descriptors. A box is as wide as the rank, rounded up to 16, 32 or 64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from narrowgauge.gemm.schedule import TileCoord
from narrowgauge.runtime.compat import gluon as compat


@gluon.jit
def count_blocks(boxes: gl.tuple) -> gl.tensor:
    return gl.cdiv(boxes[0].shape[3], boxes[0].block_shape[3])


@gluon.jit
def _borrow(
    tiles: gl.shared_memory_descriptor, box: tma.tensor_descriptor, stage: gl.tensor, STAGES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The start of a stage, whose rows have 128 bytes."""
    WIDTH: gl.constexpr = box.block_shape[3]
    whole = compat.reinterpret(
        tiles,
        gl.bfloat16,
        [STAGES * 64 // WIDTH, 1, box.block_shape[1], box.block_shape[2], WIDTH],
        box.layout,
    )
    return whole.index(stage * (64 // WIDTH))


@gluon.jit
def load_block(
    boxes: gl.tuple,
    a_tiles: gl.shared_memory_descriptor,
    b_tiles: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
    stage: gl.tensor,
    coord: TileCoord,
    block: gl.tensor,
) -> None:
    left, right = boxes
    # The tail's rows hold anything, so its tiles load out of bounds, as zeros.
    matrix = coord.group * right.block_shape[1]
    rank = gl.where(matrix < right.shape[1], block, count_blocks(boxes)) * left.block_shape[3]
    ready = full.index(stage)
    mbarrier.expect(ready, left.block_type.nbytes + right.block_type.nbytes)
    compat.tma_load(left, [0, 0, coord.row, rank], ready, _borrow(a_tiles, left, stage, full.shape[0]))
    compat.tma_load(
        right, [0, matrix, coord.column, rank], ready, _borrow(b_tiles, right, stage, full.shape[0])
    )


@gluon.jit
def read_block(
    boxes: gl.tuple,
    a_tiles: gl.shared_memory_descriptor,
    b_tiles: gl.shared_memory_descriptor,
    stage: gl.tensor,
    STAGES: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    """A consumer's 64 rows of the left factor, and all of the right."""
    left, right = boxes
    WIDTH: gl.constexpr = left.block_shape[3]
    a_tile = _borrow(a_tiles, left, stage, STAGES).reshape([128, WIDTH]).slice(WARPGROUP * 64, 64)
    return a_tile, _borrow(b_tiles, right, stage, STAGES).reshape(
        [right.block_shape[1] * right.block_shape[2], WIDTH]
    )
