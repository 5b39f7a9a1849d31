"""SYRK in portable Triton. The same kernel also computes full GEMMs."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import ceil_div
from narrowgauge.gemm.syrk import SyrkArgs, tiles
from narrowgauge.gemm.syrk.schedule import locate_triangle
from narrowgauge.runtime.launch import Launch, launch

_BLOCK_K = tl.constexpr(64)


@triton.jit(do_not_specialize=["tiles"])
def portable_syrk_gemm(
    a: tl.tensor,
    stride_a_batch: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    b: tl.tensor,
    stride_b_batch: tl.tensor,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    c: tl.tensor,
    stride_c_batch: tl.tensor,
    stride_cm: tl.tensor,
    stride_cn: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    diagonal: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    tiles: tl.tensor,
    BLOCK: tl.constexpr,
    TRIANGULAR: tl.constexpr,
) -> None:
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if TRIANGULAR:
        tile_m, tile_n = locate_triangle(tile)
    else:
        tile_m, tile_n = tile % tl.cdiv(rows, BLOCK), tile // tl.cdiv(rows, BLOCK)
    row = tile_m.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tile_n.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a += matrix * stride_a_batch + row * stride_am
    b += matrix * stride_b_batch + column * stride_bn
    acc = tl.zeros([BLOCK, BLOCK], tl.float32)
    for k0 in range(0, k, _BLOCK_K):
        offs_k = k0 + tl.arange(0, _BLOCK_K).to(tl.int64)
        a_tile = tl.load(a + offs_k[None, :] * stride_ak, (row < rows) & (offs_k[None, :] < k), other=0.0)
        b_tile = tl.load(
            b + offs_k[:, None] * stride_bk, (column < columns) & (offs_k[:, None] < k), other=0.0
        )
        acc = tl.dot(a_tile, b_tile, acc)

    mask = (row < rows) & (column < columns)
    acc *= alpha
    if c is not None:
        acc += (
            tl.load(c + matrix * stride_c_batch + row * stride_cm + column * stride_cn, mask).to(tl.float32)
            * beta
        )
    values = tl.where(row == column, acc + diagonal, acc).to(out.dtype.element_ty)
    out += matrix * rows * columns
    if TRIANGULAR:
        if tile_m == tile_n:
            values = tl.where(row >= column, values, tl.trans(values))
        else:
            tl.store(out + column * columns + row, values, mask)
    tl.store(out + row * columns + column, values, mask)


def triangular(args: SyrkArgs, out: Tensor) -> None:
    matrices, size, _ = out.shape
    block = tiles.portable_block(matrices, size, multiprocessors(out.device) if out.is_cuda else 132)
    _launch(args, out, tiles.count_triangle(size, block), block, True)


def full(args: SyrkArgs, out: Tensor) -> None:
    """Only for small matrices, which are launch-bound."""
    _launch(args, out, ceil_div(out.shape[1], 64) * ceil_div(out.shape[2], 64), 64, False)


def _launch(args: SyrkArgs, out: Tensor, count: int, block: int, is_triangular: bool) -> None:
    a, b, c = args[:3]
    arguments = (
        *(a, *a.stride(), b, *b.stride(), c, *((0, 0, 0) if c is None else c.stride())),
        *(out, *args.factors(), *out.shape[1:], a.shape[2], count),
    )
    call = Launch(portable_syrk_gemm, len(out) * count, arguments, (block, is_triangular), warps=block // 16)
    launch(out.device, call)
