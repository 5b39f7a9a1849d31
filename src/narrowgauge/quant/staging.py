"""How the Gluon casts read. A tile waits in shared memory, not in registers, so that many are in flight.

It is read from there once for each orientation; `ldmatrix` does the transposing.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from narrowgauge.core.group_kernels import BLOCK
from narrowgauge.runtime.compat import gluon as compat

# Swizzled by row bits 4 and 5, which are what differs between the rows of one transposing load.
_SHARED = gl.constexpr(gl.SwizzledSharedLayout(vec=16, per_phase=16, max_phase=4, order=[1, 0]))


@gluon.jit
def load_async(
    base: gl.tensor,
    row_stride: gl.tensor,
    rows: gl.tensor,
    first_column: gl.tensor,
    width: gl.tensor,
    gather: gl.tensor = None,
) -> gl.shared_memory_descriptor:
    """The 128x128 tile at `first_column` of the rows from `base`, with zeros past `rows` and `width`.

    `gather` points to the rows' numbers. The tile has arrived once `wait` returns.
    """
    tile = gl.allocate_shared_memory(base.dtype.element_ty, [BLOCK, BLOCK], _SHARED)
    reload_async(tile, base, row_stride, rows, first_column, width, gather)
    return tile


@gluon.jit
def from_registers(values: gl.tensor) -> gl.shared_memory_descriptor:
    """A tile that is in registers already."""
    return gl.allocate_shared_memory(values.dtype, [BLOCK, BLOCK], _SHARED, values)


@gluon.jit
def reload_async(
    tile: gl.shared_memory_descriptor,
    base: gl.tensor,
    row_stride: gl.tensor,
    rows: gl.tensor,
    first_column: gl.tensor,
    width: gl.tensor,
    gather: gl.tensor = None,
) -> None:
    VECTOR: gl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [2, 16], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
    source_row = row if gather is None else gl.load(gather + row, row < rows, other=0)
    source = base + first_column + (source_row * row_stride + column)
    columns = gl.minimum(width - first_column, BLOCK).to(gl.int32)
    compat.async_load(tile, source, (row < rows) & (column < columns))


@gluon.jit
def wait() -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def read_half(
    tile: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    VIA: gl.constexpr,
    UNMERGED: gl.constexpr = False,
) -> gl.tensor:
    """64 rows, with four threads to a row and 16 contiguous elements, one store's worth, in each thread.

    Triton merges equal reads, and keeps the values in registers between them. An UNMERGED one reads integers.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    BITS: gl.constexpr = gl.int32 if tile.dtype == gl.float32 else gl.int16
    source = compat.reinterpret(tile, BITS, [BLOCK, BLOCK], _SHARED) if UNMERGED else tile
    if TRANSPOSED:
        half = source.slice(HALF * 64, 64, dim=1).permute((1, 0)).load(layout)
    else:
        half = source.slice(HALF * 64, 64).load(layout)
    return half.to(tile.dtype, bitcast=True).to(VIA).to(gl.float32)


@gluon.jit
def hold_back_reads() -> None:
    """`__syncwarp`, for its effect on ptxas, which moves no later read ahead of it."""
    gl.inline_asm_elementwise("bar.warp.sync -1; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def max_with_nan(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
