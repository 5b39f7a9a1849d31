"""From tensors to launches of the Hopper kernels."""

import torch
import triton

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import portable, tiles
from narrowgauge.gemm.hopper.bf16 import BLOCK_K, hopper_bf16_gemm
from narrowgauge.gemm.hopper.descriptors import ALIGNMENT, addressable, empty_addressable, ragged, tiled
from narrowgauge.gemm.hopper.fp8 import hopper_fp8_gemm
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, LAUNCH_REGISTERS
from narrowgauge.gemm.products import NO_FACTORS, Factors
from narrowgauge.runtime.launch import Launch, launch

_BLOCK_N, _BLOCK_K = BLOCK_N.value, BLOCK_K.value


def fp8_mm(a: Operand, b: Operand, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    # A scale for each column of the tile would not fit in the registers.
    if b.height == 1 or _any_empty(a.data, b.data):
        portable.fp8_mm(a, b, blocks, bias, out)
    else:
        _launch_fp8(a, b, blocks, bias, out)


def fp8_weight_grad(a: Operand, b: Operand, blocks: RowBlocks, out: torch.Tensor) -> None:
    if _any_empty(a.data, b.data, out):
        out.zero_()
    else:
        _launch_fp8(a, b, blocks, None, out)


def bf16_mm(
    x: torch.Tensor,
    w: torch.Tensor,
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    factors: Factors = NO_FACTORS,
) -> None:
    if _any_empty(x, w):
        portable.bf16_mm(x, w, blocks, bias, out, factors)
        return
    _launch(hopper_bf16_gemm, *bf16_operands(x, w), (x.shape[1], *factors), blocks, bias, out)


def bf16_operands(x: torch.Tensor, w: torch.Tensor, strips: int = 1) -> tuple[object, object]:
    b = (
        tiled(addressable(w.mT), _BLOCK_N, _BLOCK_K)
        if w.stride(-2) == 1
        else tiled(addressable(w), _BLOCK_K, _BLOCK_N)
    )
    matrices = max(strips // 2, 1)
    return tiled(addressable(x), 64 // matrices, _BLOCK_K, matrices), b


def fp8_operands(a: Operand, b: Operand) -> tuple[object, object]:
    return tiled(a.data, BLOCK, BLOCK), tiled(b.data, _BLOCK_N, BLOCK)


def bf16_weight_grad(
    a: torch.Tensor, b: torch.Tensor, blocks: RowBlocks, out: torch.Tensor, factors: Factors = NO_FACTORS
) -> None:
    if _any_empty(a, b, out):
        out.zero_()
    else:
        a, b = addressable(a), addressable(b)
        left, right = (
            ragged(a, a.shape[1], a.stride(0), _BLOCK_K, 64),
            ragged(b, b.shape[1], b.stride(0), _BLOCK_K, _BLOCK_N),
        )
        _launch(hopper_bf16_gemm, left, right, (0, *factors), blocks, None, out)


def _any_empty(*tensors: torch.Tensor) -> bool:
    """TMA cannot describe a tensor without elements."""
    return not all(map(torch.Tensor.numel, tensors))


def _launch_fp8(
    a: Operand, b: Operand, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    scales = (a.scale.contiguous(), b.scale.contiguous())
    k_blocks = len(a.data) // (blocks.groups if out.dim() == 3 else 1)
    in_lockstep = out.dim() == 2 and k_blocks >= tiles.LOCKSTEP_K_BLOCKS
    _launch(
        hopper_fp8_gemm, *fp8_operands(a, b), scales, blocks, bias, out, None if in_lockstep else k_blocks
    )


def _launch(
    kernel: triton.KernelInterface,
    a: object,
    b: object,
    arguments: tuple[object, ...],
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    k_blocks: int | None = None,
) -> None:
    """`k_blocks` is a tile's typical number, if a long GEMM is to be split into several launches."""
    k_grouped = out.dim() == 3
    rows, columns = out.shape[-2:]
    transposed = not out.is_contiguous()
    width = rows if transposed else columns
    if width * out.element_size() % ALIGNMENT:
        target = empty_addressable(out.mT if transposed else out)
        row_stride = target.stride(-2)
    else:
        target, row_stride = out, width
    boxes = ragged(target, width, row_stride, *((128, 64) if transposed else (64, 128)))
    row_tiles = blocks.groups * ceil_div(rows, BLOCK) if k_grouped else blocks.capacity
    count = row_tiles * ceil_div(columns, _BLOCK_N)
    programs = min(count, multiprocessors(out.device))
    bias = None if bias is None else bias.contiguous()
    arguments = (a, b, boxes, *arguments, bias, blocks.table, blocks.groups, rows, columns)
    constants = (*tiles.hopper_tiles(out.element_size()), k_grouped)
    ranges = [(0, count)] if k_blocks is None else tiles.hopper_tile_ranges(count, programs, k_blocks)
    for tile_range in ranges:
        launch(
            out.device,
            Launch(kernel, programs, (*arguments, *tile_range), constants, registers=LAUNCH_REGISTERS),
        )
    if target is not out:
        out.copy_(target.mT if transposed else target)
