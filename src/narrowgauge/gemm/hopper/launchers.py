"""From tensors to launches of the Hopper kernels."""

import torch
import triton

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.launch import launch
from narrowgauge.core.panels import Panels
from narrowgauge.gemm import portable, tiles
from narrowgauge.gemm.hopper.bf16 import STEP, hopper_bf16_gemm
from narrowgauge.gemm.hopper.descriptors import addressable, empty_addressable, is_addressable, ragged, tiled
from narrowgauge.gemm.hopper.fp8 import hopper_fp8_gemm
from narrowgauge.gemm.hopper.ring import LAUNCH_REGISTERS, TILE_WIDTH

_WIDTH, _STEP = TILE_WIDTH.value, STEP.value
EXTRA = {}


def fp8_mm(a: Panels, b: Panels, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    # A scale for each column of the tile would not fit in the registers.
    if b.height == 1 or _any_empty(a.data, b.data):
        portable.fp8_mm(a, b, blocks, bias, out)
    else:
        _launch_fp8(a, b, blocks, bias, out)


def fp8_weight_grad(a: Panels, b: Panels, blocks: RowBlocks, out: torch.Tensor) -> None:
    if _any_empty(a.data, b.data, out):
        out.zero_()
    else:
        _launch_fp8(a, b, blocks, None, out)


def bf16_mm(
    x: torch.Tensor, w: torch.Tensor, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    if _any_empty(x, w):
        portable.bf16_mm(x, w, blocks, bias, out)
        return
    b = tiled(addressable(w.mT), _WIDTH, _STEP) if w.stride(1) == 1 else tiled(addressable(w), _STEP, _WIDTH)
    _launch(hopper_bf16_gemm, tiled(addressable(x), 64, _STEP), b, (x.shape[1],), blocks, bias, out)


def bf16_weight_grad(a: torch.Tensor, b: torch.Tensor, blocks: RowBlocks, out: torch.Tensor) -> None:
    if _any_empty(a, b, out):
        out.zero_()
    else:
        left, right = ragged(addressable(a), _STEP, 64), ragged(addressable(b), _STEP, _WIDTH)
        _launch(hopper_bf16_gemm, left, right, (0,), blocks, None, out)


def _any_empty(*tensors: torch.Tensor) -> bool:
    """TMA cannot describe a tensor without elements."""
    return any(tensor.numel() == 0 for tensor in tensors)


def _launch_fp8(
    a: Panels, b: Panels, blocks: RowBlocks, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    left, right = tiled(addressable(a.data), BLOCK, BLOCK), tiled(addressable(b.data), _WIDTH, BLOCK)
    scales = (a.scale.transpose(0, 1).contiguous(), b.scale.transpose(0, 1).contiguous())
    _launch(hopper_fp8_gemm, left, right, scales, blocks, bias, out)


def _launch(
    kernel: triton.KernelInterface,
    a: object,
    b: object,
    arguments: tuple[object, ...],
    blocks: RowBlocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    by_depth = out.dim() == 3
    rows, columns = out.shape[-2:]
    transposed = not out.is_contiguous()
    stored = (out.mT if transposed else out).flatten(0, -2)
    target = stored if is_addressable(stored) else empty_addressable(stored)
    config = tiles.hopper_tiles(out.element_size())
    row_tiles = blocks.groups * ceil_div(rows, BLOCK) if by_depth else blocks.capacity
    launch(
        kernel,
        min(row_tiles * ceil_div(columns, _WIDTH), multiprocessors(out.device)),
        out.device,
        *(a, b, ragged(target, 128, 64) if transposed else ragged(target, 64, 128)),
        *arguments,
        None if bias is None else bias.contiguous(),
        *(blocks.table, blocks.groups, rows, columns),
        *(config.stages, config.band, by_depth),
        num_warps=4,
        maxnreg=LAUNCH_REGISTERS,
        **EXTRA,
    )
    if target is not stored:
        stored.copy_(target)
