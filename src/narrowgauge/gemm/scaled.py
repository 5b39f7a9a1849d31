"""The operation behind `scaled_grouped_mm`, on operands that are already cast."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.formats import E4M3, FORMATS
from narrowgauge.core.operand import Operand, as_blockwise
from narrowgauge.core.quantized import Quantized, as_operand, plain_scale
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm.backends import decode_rows, gemm
from narrowgauge.gemm.problem import Epilogue
from narrowgauge.runtime.op import operation


class _Inputs(NamedTuple):
    """x is (M, K) and w is (G, N, K), as bytes."""

    x: Tensor
    x_scale: Tensor
    x_decode_scale: Tensor | None
    w: Tensor
    w_scale: Tensor
    w_decode_scale: Tensor | None
    x_offs: Tensor | None  # the groups that x was cast in, if they are not `offs`
    offs: Tensor


class _Options(NamedTuple):
    x_format: str
    x_swizzled: bool
    w_format: str
    w_swizzled: bool
    same_groups: bool
    out_dtype: torch.dtype
    backend: str


class _Result(NamedTuple):
    out: Tensor


def grouped_mm(qx: Quantized, qw: Quantized, offs: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    options = _Options(qx.format, qx.swizzled, qw.format, qw.swizzled, qx.offs is offs, out_dtype, backend)
    return _multiply(_Inputs(*_tensors(qx, -1), *_tensors(qw, -2), qx.offs, offs), options).out


def _tensors(q: Quantized, k_dim: int) -> tuple[Tensor, Tensor, Tensor | None]:
    if FORMATS[q.format].is_micro:
        return as_operand(q)[:3]
    data, scale = q.data.view(torch.uint8), plain_scale(q).detach()
    return data if k_dim == -1 else data.mT, scale if q.dim == k_dim else scale.mT, None


@operation("scaled_grouped_mm")
def _multiply(inputs: _Inputs, options: _Options) -> _Result:
    x, w, backend, row_scale = inputs.x, inputs.w, options.backend, None
    out = x.new_empty((x.shape[0], w.shape[1]), dtype=options.out_dtype)
    if FORMATS[options.x_format].is_micro:
        a = Operand(x, inputs.x_scale, inputs.x_decode_scale, options.x_format, options.x_swizzled)
        b = Operand(w, inputs.w_scale, inputs.w_decode_scale, options.w_format, options.w_swizzled)
        if inputs.x_decode_scale is not None and inputs.x_decode_scale.dim() == 2:
            a, row_scale = decode_rows(a._replace(decode_scale=None), None, backend)[0], a.decode_scale[:, 0]  # type: ignore[index]
        elif not options.same_groups:
            a, row_scale = decode_rows(a, inputs.x_offs, backend)
    else:
        # Groups start anywhere, so a tile of rows could meet two 128x128 blocks.
        height = FORMATS[options.x_format].height
        x_scale = inputs.x_scale.repeat_interleave(height, 0)[: x.shape[0]] if height > 1 else inputs.x_scale
        a = as_blockwise(x.view(E4M3)[None], x_scale[None], 1)
        b = as_blockwise(w.view(E4M3), inputs.w_scale, FORMATS[options.w_format].height)
    gemm(
        a,
        b,
        plan_blocks(inputs.offs, x.shape[0], backend),
        out,
        backend,
        epilogue=Epilogue(row_scale=row_scale),
    )
    return _Result(out)
