"""The custom op behind `quantize`, for the blockwise formats."""

import torch

from narrowgauge.core.formats import BLOCK, E4M3, ceil_div
from narrowgauge.core.groups import RowBlocks, empty_blocks
from narrowgauge.core.operand import as_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.quant.blockwise.cast import cast_fp8
from narrowgauge.quant.stacks import as_stack
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import is_traced


def quantize(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, ...]:
    return (_op if is_traced(x, offs) else _quantize)(x, offs, height, dim, rule, backend)


def _quantize(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Elements and scales with the cast dimension last, and the padded group ends."""
    data, scale, table = _cast(x, offs, height, dim, rule, backend)
    if offs is None or table is None:
        return data, scale, x.new_empty(0, dtype=torch.int32)
    return data, scale, RowBlocks(table, x.shape[0], offs.shape[0]).padded_ends()


@planned
def _cast(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    blocks = None if offs is None else plan_blocks(offs, x.shape[0], backend)
    data_shape, scale_shape = _shapes(x, blocks, height, dim)
    stack = as_stack(x, by_rows=height == 1 and dim == -1)
    matrices, rows, k_blocks = stack.shape[0], stack.shape[1 if dim == -1 else 2], scale_shape[-1]

    data = x.new_empty((matrices, rows, k_blocks * BLOCK), dtype=E4M3)
    scale = x.new_empty((matrices, ceil_div(rows, height), k_blocks), dtype=torch.float32)
    out = as_blockwise(data, scale, height)
    targets = (out, None) if dim == -1 else (None, out)
    cast_fp8(stack, *targets, backend=backend, blocks=blocks, rule=rule)

    if data.shape[2] != data_shape[-1]:
        data = data[..., : data_shape[-1]].clone(memory_format=torch.contiguous_format)
    return data.view(data_shape), scale.view(scale_shape), None if blocks is None else blocks.table


def _empty_results(
    x: torch.Tensor, offs: torch.Tensor | None, height: int, dim: int, rule: str, backend: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    blocks = None if offs is None else empty_blocks(offs, x.shape[0])
    data_shape, scale_shape = _shapes(x, blocks, height, dim)
    ends = x.new_empty(0 if blocks is None else blocks.groups, dtype=torch.int32)
    return x.new_empty(data_shape, dtype=E4M3), x.new_empty(scale_shape, dtype=torch.float32), ends


def _shapes(x: torch.Tensor, blocks: RowBlocks | None, height: int, dim: int) -> tuple[list[int], list[int]]:
    data = list(x.shape if dim == -1 else x.mT.shape)
    if blocks is not None and dim == -2:
        data[-1] = blocks.capacity * BLOCK
    scale = [*data[:-1], ceil_div(data[-1], BLOCK)]
    if height > 1:
        scale[-2] = ceil_div(scale[-2], height)
    return data, scale


_op = torch.library.custom_op("narrowgauge::quantize_fp8", _quantize, mutates_args=())
_op.register_fake(_empty_results)
