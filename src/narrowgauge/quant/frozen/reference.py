"""Frozen weights' operands in plain PyTorch, a matrix at a time. The kernel matches these bit for bit."""

import torch
from torch import Tensor

from narrowgauge.core import micro_values
from narrowgauge.core.formats import BLOCK, FORMATS
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, empty_micro
from narrowgauge.quant.blockwise.cast import cast_fp8
from narrowgauge.quant.frozen import NATIVE, Frozen, folding_rule
from narrowgauge.quant.micro.cast import Job, cast_micro


def fold(weight: Frozen, target: Operand, blocks: RowBlocks, transposes: bool) -> None:
    for group in _with_rows(blocks):
        own = target._replace(data=target.data[:, group, None], scale=target.scale[:, group, None])
        if weight.format == NATIVE:
            codes, scale = weight.data[group], weight.scale[group]
            codes, scale = (codes.T.contiguous(), scale.T) if transposes else (codes, scale)
            codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % BLOCK))
            own.data.view(torch.uint8)[:, 0] = codes.unflatten(1, (scale.shape[1], BLOCK)).transpose(0, 1)
            own.scale[:, 0] = scale.T
        else:
            values = _values(weight, group, weight.decode_scale)
            values = values.T.contiguous() if transposes else values
            cast_fp8(values, own, None, backend="reference", rule=folding_rule(weight.format))


def round_and_fold(
    weight: Tensor,
    rowwise: Operand | None,
    colwise: Operand | None,
    via: torch.dtype,
    routed: RowBlocks | None,
) -> None:
    rounded = empty_micro(weight, weight.shape, "mxfp4", -1, None, False)
    cast_micro(Job(weight, rounded, None, FORMATS["mxfp4"].rules[0], via), "reference")
    values = micro_values.dequantize(rounded, -1, None)[..., : weight.shape[2]]
    cast_fp8(values, rowwise, colwise, backend="reference", rule=folding_rule("mxfp4"))


def decode(weight: Frozen, out: Tensor, blocks: RowBlocks) -> None:
    for group in _with_rows(blocks):
        out[group] = _values(weight, group, None)


def _with_rows(blocks: RowBlocks) -> list[int]:
    return [group for group, span in enumerate(blocks.block_slices()) if span.stop > span.start]


def _values(weight: Frozen, group: int, decode_scale: Tensor | None) -> Tensor:
    spec, data, scale = FORMATS[weight.format], weight.data[group], weight.scale[group]
    if spec.is_micro:
        second = None if decode_scale is None else decode_scale[group]
        return micro_values.dequantize(Operand(data, scale, second, weight.format, False), -1, None)
    return micro_values.e4m3_values(data) * spec.expand_scale(scale, data.shape)
