"""fprop for groups of a few rows, as in decoding, whose time is that of reading the weights.

The operands are swapped: a tile of weights is the tensor cores' tall side, and 16 rows the other. Weights are
read once, in their stored format, and widened in registers. Every back end with kernels runs this one.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS, ceil_div
from narrowgauge.core.group_kernels import BLOCK, group_of, start_row
from narrowgauge.core.groups import RowBlocks
from narrowgauge.gemm.problem import Epilogue
from narrowgauge.quant.frozen import Frozen
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.runtime.plans import minimum

_BLOCK_M = tl.constexpr(16)
_BLOCK_N, _WARPS, _STAGES = 32, 2, 3


@triton.jit
def _load_weights(
    w: tl.tensor,
    stride_wk: tl.tensor,
    scales: tl.tensor,
    stride_s_block: tl.tensor,
    has_column: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    ELEMENT: tl.constexpr,
    LENGTH: tl.constexpr,
    READS_FP8: tl.constexpr,
) -> tl.tensor:
    """128 along K in bfloat16, which holds microscaled values exactly. Blockwise scales are left out."""
    PER_BYTE: tl.constexpr = 2 if ELEMENT == "e2m1" else 1
    offs_k = first // PER_BYTE + tl.arange(0, BLOCK // PER_BYTE)[None, :]
    tile = tl.load(w + offs_k * stride_wk, has_column & (offs_k < k), other=0)
    if ELEMENT is not None:
        tile = elements.decode(tile, ELEMENT, READS_FP8)
        if LENGTH < BLOCK:
            block = first // LENGTH + tl.arange(0, BLOCK // LENGTH)[None, :]
            inside = has_column & (block < k * PER_BYTE // LENGTH)
            codes = tl.load(scales + block * stride_s_block, inside, other=0)
            scale = elements.decode_e8m0(codes) if LENGTH == 32 else elements.decode(codes, "e4m3", READS_FP8)
            tile = tl.reshape(tile, (w.shape[0], BLOCK // LENGTH, LENGTH)) * scale[:, :, None]
            tile = tl.reshape(tile, (w.shape[0], BLOCK))
    return tile.to(tl.bfloat16)


@triton.jit(
    do_not_specialize=["decode_scale", "stride_second", "stride_s_group", "bias_scale", "slots", "groups"]
)
def few_rows_gemm(
    x: tl.tensor,
    stride_xm: tl.tensor,
    stride_xk: tl.tensor,
    w: tl.tensor,
    stride_w_group: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    stored_k: tl.tensor,
    scales: tl.tensor,
    stride_s_group: tl.int64,
    stride_sn: tl.tensor,
    stride_s_block: tl.tensor,
    decode_scale: tl.tensor,
    stride_second: tl.int64,
    bias: tl.tensor,
    bias_scale: tl.tensor,
    low_left: tl.tensor,
    low_right: tl.tensor,
    stride_low_group: tl.tensor,
    rank: tl.tensor,
    out: tl.tensor,
    stride_out: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    groups: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    ELEMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    READS_FP8: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One row block by BLOCK_N columns. A block of more than 16 rows finds its weights again in L2.

    With `slots`, `table` is each output row's group, and so many of those rows share one of x.
    """
    column_tiles = tl.cdiv(columns, BLOCK_N)
    block = tl.program_id(0) // column_tiles
    column = (tl.program_id(0) % column_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    if slots is None:
        group, start, end = group_of(table, block), start_row(table, block), start_row(table, block + 1)
    else:
        group, start, end = tl.load(table + block), block, block + 1
        group = tl.where(group < 0, groups, group)
        x += (block // slots - block).to(tl.int64) * stride_xm
    # The tail's sums are empty.
    has_column, length = (column < columns) & (group < groups), tl.where(group < groups, k, 0)
    group = group.to(tl.int64)
    w += group * stride_w_group + column * stride_wn
    if ELEMENT is not None:
        scales += group * stride_s_group + column // HEIGHT * stride_sn
    for top in range(start, end, _BLOCK_M):
        row = (top + tl.arange(0, _BLOCK_M)[None, :]).to(tl.int64)
        acc = tl.zeros([BLOCK_N, _BLOCK_M], tl.float32)
        for step in range(tl.cdiv(length, BLOCK)):
            first = tl.cast(step, tl.int64) * BLOCK
            offs_k = first + tl.arange(0, BLOCK)[:, None]
            rows = tl.load(x + row * stride_xm + offs_k * stride_xk, (row < end) & (offs_k < k), other=0.0)
            tile = _load_weights(
                w, stride_wk, scales, stride_s_block, has_column, first, stored_k, ELEMENT, LENGTH, READS_FP8
            )
            if ELEMENT is not None and LENGTH == BLOCK:
                acc += tl.dot(tile, rows) * tl.load(scales + step * stride_s_block, has_column, other=0.0)
            else:
                acc = tl.dot(tile, rows, acc)
        has_row = (row < end) & (group < groups)
        if decode_scale is not None:
            acc *= tl.load(decode_scale + group * stride_second, group < groups, other=0.0)
        if bias is not None:
            addend = tl.load(bias + group * columns + column, has_column, other=0.0)
            if bias_scale is not None:
                addend = addend * tl.load(bias_scale + row, has_row, other=0.0).to(tl.float32)
            acc += addend
        if low_left is not None:
            for low in range(0, rank, 16):
                across, down = low + tl.arange(0, 16)[None, :], low + tl.arange(0, 16)[:, None]
                right = low_right + group * stride_low_group + column * rank + across
                acc = tl.dot(
                    tl.load(right, has_column & (across < rank), other=0.0),
                    tl.load(low_left + row * rank + down, has_row & (down < rank), other=0.0),
                    acc,
                )
        tl.store(
            out + row * stride_out + column, acc.to(out.dtype.element_ty), (row < end) & (column < columns)
        )


def gemm(x: Tensor, weight: Tensor | Frozen, blocks: RowBlocks, out: Tensor, epilogue: Epilogue) -> None:
    """x is bfloat16, and the weights count as rounded to that if they are not frozen."""
    # Every block in use has a row.
    _launch(x, weight, _Rows(blocks.table, None, minimum(blocks.capacity, blocks.rows)), out, epilogue)


def gemm_by_slot(
    x: Tensor, weight: Tensor | Frozen, ids: Tensor, slots: int, out: Tensor, epilogue: Epilogue
) -> None:
    """The same, unsorted: row i is `x[i // slots]` by the group that dense `ids` name, or else zero."""
    _launch(x, weight, _Rows(ids, slots, out.shape[0]), out, epilogue)


class _Rows(NamedTuple):
    table: Tensor
    slots: int | None
    blocks: int


def _launch(x: Tensor, weight: Tensor | Frozen, rows: _Rows, out: Tensor, epilogue: Epilogue) -> None:
    bias, bias_scale, _, _, low_rank = epilogue
    constants: tuple[object, ...]
    if isinstance(weight, Frozen):
        data, scale, second, format, transposed, _ = weight
        data, scale = (data.mT, scale.mT) if transposed else (data, scale)
        spec = FORMATS[format]
        scales = (scale, *scale.stride(), second, 0 if second is None else second.stride(0))
        constants = (spec.element.name, spec.height, spec.length)
    else:
        data, scales, constants = weight, (None, 0, 0, 0, None, 0), (None, None, None)
    arguments = (
        *(x, *x.stride(), data, *data.stride(), data.shape[2], *scales),
        *(None if bias is None else bias.contiguous(), bias_scale),
        *((None,) * 4 if low_rank is None else low_rank.arguments()),
        *(out, out.stride(0), rows.table, rows.slots, data.shape[0], out.shape[1], x.shape[1]),
    )
    programs = rows.blocks * ceil_div(out.shape[1], _BLOCK_N)
    constants = (*constants, elements.reads_fp8(out.device), _BLOCK_N)
    launch(out.device, Launch(few_rows_gemm, programs, arguments, constants, _WARPS, _STAGES))
