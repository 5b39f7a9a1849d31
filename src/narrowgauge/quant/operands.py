"""Casting a tensor to its rowwise and colwise operands in one read, in any format."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.formats import BLOCK, E4M3, FORMATS
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, as_bf16, empty_blockwise, empty_micro
from narrowgauge.quant.blockwise.cast import cast_fp8
from narrowgauge.quant.frozen import round_and_fold
from narrowgauge.quant.micro.cast import Job, cast_micro, normalize_rows, round_to_nvfp4
from narrowgauge.quant.recipe import Formats


class Operands(NamedTuple):
    """Each is None unless it was asked for. Callers know which, so Any spares them a check."""

    rowwise: Operand | Any
    colwise: Operand | Any
    uncast: Operand | None = None  # what a microscaled format was cast from

    @property
    def for_adapters(self) -> Operand:
        """LoRA's GEMMs read blockwise FP8 or bfloat16."""
        return self.uncast or self.rowwise


class Buffers(NamedTuple):
    """An operand as it is saved for backward: only its tensors. Its recipe knows the rest."""

    data: Tensor | None = None
    scale: Tensor | None = None
    decode_scale: Tensor | None = None
    row_scale: Tensor | None = None


def cast(
    x: Tensor,
    formats: Formats,
    rule: str,
    backend: str,
    *,
    rowwise: bool | Operand,
    colwise: bool | Operand,
    blocks: RowBlocks | None = None,
    via: torch.dtype | None = None,
    gather: Tensor | None = None,
    routed: RowBlocks | None = None,
) -> Operands:
    """Of grouped rows, given their `blocks`, or else of a stack of weights.

    `rowwise` and `colwise` say which are wanted; a blockwise one may be given, to be filled. `via`, `gather`
    and `routed` are `cast_fp8`'s, and only blockwise formats gather.
    """
    if not (rowwise or colwise):
        return Operands(None, None)
    if formats.is_blockwise:
        rows = empty_operand(x, x.shape, formats, blocks) if rowwise is True else rowwise or None
        columns = (
            empty_operand(x, x.shape, formats, blocks, colwise=True) if colwise is True else colwise or None
        )
        if formats.through_mxfp4:
            round_and_fold(x, rows, columns, via or x.dtype, routed, backend)
        else:
            cast_fp8(
                x,
                rows,
                columns,
                backend=backend,
                blocks=blocks,
                rule=rule,
                via=via,
                gather=gather,
                routed=routed,
            )
        return Operands(rows, columns)
    if formats.colwise is not None:
        return _cast_micro(x, formats, rule, backend, bool(rowwise), bool(colwise), blocks, via or x.dtype)
    if formats.through_nvfp4:
        only = round_to_nvfp4(x, rule, via or x.dtype, None if blocks is None else blocks.groups, backend)
    elif formats.is_bf16:
        only = as_bf16(
            x.to(torch.bfloat16, memory_format=torch.contiguous_format) if x.dtype != torch.bfloat16 else x
        )
    else:
        only = _cast_micro(x, formats, rule, backend, True, False, blocks, via or x.dtype).rowwise
    uncast = None if formats.is_bf16 else as_bf16(x)
    return Operands(only if rowwise else None, only._replace(transposed=True) if colwise else None, uncast)


def empty_operand(
    like: Tensor, shape: tuple[int, ...], formats: Formats, blocks: RowBlocks | None, *, colwise: bool = False
) -> Operand:
    """A blockwise one. Colwise, each row block is padded to a K-block of its own."""
    matrices, rows, columns = (shape[0], shape[1], shape[2]) if blocks is None else (1, blocks.rows, shape[1])
    if not colwise:
        return empty_blockwise(like, matrices, rows, columns, FORMATS[formats.rowwise].height)
    length = rows if blocks is None else blocks.capacity * BLOCK
    return empty_blockwise(
        like, matrices, columns, length, FORMATS[formats.colwise or formats.rowwise].height
    )


def save(operand: Operand | None) -> Buffers:
    if operand is None:
        return Buffers()
    # As bytes, since torch's tooling tries to sum any floating-point output of an op.
    data = operand.data.view(torch.uint8) if operand.is_blockwise else operand.data
    return Buffers(data, operand.scale, operand.decode_scale, operand.row_scale)


def restore(saved: Buffers, formats: Formats, *, colwise: bool) -> Operand:
    assert saved.data is not None
    format = formats.colwise if colwise and formats.colwise is not None else formats.rowwise
    data = saved.data.view(E4M3) if formats.is_blockwise else saved.data
    transposed = colwise and formats.colwise is None
    return Operand(data, saved.scale, saved.decode_scale, format, True, saved.row_scale, transposed)  # type: ignore[arg-type]


def _cast_micro(
    x: Tensor,
    formats: Formats,
    rule: str,
    backend: str,
    rowwise: bool,
    colwise: bool,
    blocks: RowBlocks | None,
    via: torch.dtype,
) -> Operands:
    groups, ends = (None, None) if blocks is None else (blocks.groups, blocks.ends())
    rows, columns = (
        empty_micro(x, x.shape, formats.rowwise, dim, groups, True) if is_wanted else None
        for dim, is_wanted in ((-1, rowwise), (-2, colwise))
    )
    if formats.scales_rows and rows is not None:
        x, row_scale, bound = normalize_rows(x, via, groups or 0, backend)
        cast_micro(Job(x, rows, columns, rule, via, ends, given=bound, given_as="amax"), backend)
        return Operands(rows._replace(row_scale=row_scale), None)
    cast_micro(Job(x, rows, columns, rule, via, ends), backend)
    return Operands(rows, columns, as_bf16(x))
