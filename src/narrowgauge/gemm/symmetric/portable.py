"""The symmetric product in portable Triton. The same kernel also computes whole, general products."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import ceil_div
from narrowgauge.gemm.symmetric import Sum, tiles
from narrowgauge.gemm.symmetric.schedule import locate_triangle
from narrowgauge.runtime.launch import Launch, launch

_STEP = tl.constexpr(64)


@triton.jit(do_not_specialize=["tiles"])
def portable_square_gemm(
    a: tl.tensor,
    a_matrix: tl.tensor,
    a_row: tl.tensor,
    a_step: tl.tensor,
    b: tl.tensor,
    b_matrix: tl.tensor,
    b_row: tl.tensor,
    b_step: tl.tensor,
    c: tl.tensor,
    c_matrix: tl.tensor,
    c_row: tl.tensor,
    c_column: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    diagonal: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    tiles: tl.tensor,
    BLOCK: tl.constexpr,
    SYMMETRIC: tl.constexpr,
) -> None:
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if SYMMETRIC:
        down, across = locate_triangle(tile)
    else:
        down, across = tile % tl.cdiv(rows, BLOCK), tile // tl.cdiv(rows, BLOCK)
    row = down.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = across.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a += matrix * a_matrix + row * a_row
    b += matrix * b_matrix + column * b_row
    sums = tl.zeros([BLOCK, BLOCK], tl.float32)
    for done in range(0, depth, _STEP):
        step = done + tl.arange(0, _STEP).to(tl.int64)
        left = tl.load(a + step[None, :] * a_step, (row < rows) & (step[None, :] < depth), other=0.0)
        right = tl.load(b + step[:, None] * b_step, (column < columns) & (step[:, None] < depth), other=0.0)
        sums = tl.dot(left, right, sums)

    inside = (row < rows) & (column < columns)
    sums *= alpha
    if c is not None:
        sums += tl.load(c + matrix * c_matrix + row * c_row + column * c_column, inside).to(tl.float32) * beta
    values = tl.where(row == column, sums + diagonal, sums).to(out.dtype.element_ty)
    out += matrix * rows * columns
    if SYMMETRIC:
        if down == across:
            values = tl.where(row >= column, values, tl.trans(values))
        else:
            tl.store(out + column * columns + row, values, inside)
    tl.store(out + row * columns + column, values, inside)


def symmetric(terms: Sum, out: Tensor) -> None:
    matrices, size, _ = out.shape
    block = tiles.portable_block(matrices, size, multiprocessors(out.device) if out.is_cuda else 132)
    _launch(terms, out, tiles.count_triangle(size, block), block, True)


def general(terms: Sum, out: Tensor) -> None:
    """Only for small matrices, where it is the launch that counts."""
    _launch(terms, out, ceil_div(out.shape[1], 64) * ceil_div(out.shape[2], 64), 64, False)


def _launch(terms: Sum, out: Tensor, count: int, block: int, is_symmetric: bool) -> None:
    a, b, c = terms[:3]
    arguments = (
        *(a, *a.stride(), b, *b.stride(), c, *((0, 0, 0) if c is None else c.stride())),
        *(out, *terms.factors(), *out.shape[1:], a.shape[2], count),
    )
    call = Launch(portable_square_gemm, len(out) * count, arguments, (block, is_symmetric), warps=block // 16)
    launch(out.device, call)
