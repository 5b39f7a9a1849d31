"""The custom op behind `scaled_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.formats import E4M3
from narrowgauge.core.groups import plan_blocks
from narrowgauge.core.panels import as_panels
from narrowgauge.gemm.products import products


@torch.library.custom_op("narrowgauge::scaled_grouped_mm", mutates_args=())
def grouped_mm(
    x: Tensor,
    x_scale: Tensor,
    x_height: int,
    w: Tensor,
    w_scale: Tensor,
    w_height: int,
    offs: Tensor,
    out_dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """x is (M, K) and w is (G, N, K), as bytes; a height is the number of rows that share a scale."""
    rows = x.shape[0]
    if x_height > 1:
        # Groups start anywhere, so a tile of rows could meet two square blocks.
        x_scale = x_scale.repeat_interleave(x_height, 0)[:rows]
    out = x.new_empty((rows, w.shape[1]), dtype=out_dtype)
    a, b = as_panels(x.view(E4M3)[None], x_scale[None], 1), as_panels(w.view(E4M3), w_scale, w_height)
    products(backend).fp8_mm(a, b, plan_blocks(offs, rows, backend), None, out)
    return out


@grouped_mm.register_fake
def _(x: Tensor, x_scale: Tensor, x_height: int, w: Tensor, *others: Any) -> Tensor:
    *_, out_dtype, _backend = others
    return x.new_empty((x.shape[0], w.shape[1]), dtype=out_dtype)
