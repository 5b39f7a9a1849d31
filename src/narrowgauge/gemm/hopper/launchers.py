"""From tensors to launches of the Hopper kernels."""

from collections.abc import Sequence

import torch
import triton

from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import tiles
from narrowgauge.gemm.hopper.bf16 import BLOCK_K, hopper_bf16_gemm
from narrowgauge.gemm.hopper.descriptors import (
    ALIGNMENT,
    addressable,
    empty_addressable,
    is_addressable,
    narrow,
    ragged,
    tiled,
)
from narrowgauge.gemm.hopper.fp8 import hopper_fp8_gemm
from narrowgauge.gemm.hopper.pipeline import BLOCK_N, LAUNCH_REGISTERS
from narrowgauge.gemm.problem import Gemm
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.runtime.plans import minimum

_BLOCK_N, _BLOCK_K = BLOCK_N.value, BLOCK_K.value


def decline(problem: Gemm) -> str | None:
    """Why these kernels cannot take it."""
    if problem.b.is_blockwise and problem.b.height == 1:
        return "a scale for each column of a tile would not fit in the registers"
    if not problem.is_k_grouped and _is_empty(problem):
        return "TMA cannot describe a tensor without elements"
    return None


def gemm(problem: Gemm) -> None:
    a, b, blocks, out, epilogue = problem
    arguments: tuple[object, ...]
    if _is_empty(problem):
        out.zero_()
    elif a.is_blockwise:
        row_tiles = blocks.groups * ceil_div(out.shape[1], BLOCK) if problem.is_k_grouped else None
        block_n = tiles.fp8_block_n(out.shape[-1], row_tiles, multiprocessors(out.device))
        arguments = (a.scale.contiguous(), b.scale.contiguous())
        _launch(hopper_fp8_gemm, fp8_operands(a, b, block_n), arguments, problem, block_n)
    elif problem.is_k_grouped:
        left, right = addressable(a.values.T), addressable(b.values.T)
        boxes = [
            ragged(x, x.shape[1], x.stride(0), _BLOCK_K, size) for x, size in ((left, 64), (right, _BLOCK_N))
        ]
        _launch(hopper_bf16_gemm, boxes, (0, None, epilogue.group_scale), problem)
    else:
        arguments = (a.values.shape[1], epilogue.row_scale, epilogue.group_scale)
        _launch(hopper_bf16_gemm, bf16_operands(a.values, b.values.mT), arguments, problem)


def bf16_operands(x: torch.Tensor, w: torch.Tensor, strips: int = 1) -> tuple[object, object]:
    b = (
        tiled(addressable(w.mT), _BLOCK_N, _BLOCK_K)
        if w.stride(-2) == 1
        else tiled(addressable(w), _BLOCK_K, _BLOCK_N)
    )
    matrices = max(strips // 2, 1)
    return tiled(addressable(x), 64 // matrices, _BLOCK_K, matrices), b


def fp8_operands(a: Operand, b: Operand, block_n: int = _BLOCK_N) -> tuple[object, object]:
    return tiled(a.data, BLOCK, BLOCK), tiled(b.data, block_n, BLOCK)


def _is_empty(problem: Gemm) -> bool:
    return not (problem.a.data.numel() and problem.b.data.numel() and problem.out.numel())


def _launch(
    kernel: triton.KernelInterface,
    operands: Sequence[object],
    arguments: tuple[object, ...],
    problem: Gemm,
    block_n: int = _BLOCK_N,
) -> None:
    _, _, blocks, out, (bias, bias_scale, _, _, low_rank) = problem
    k_grouped, (rows, columns), transposed = problem.is_k_grouped, out.shape[-2:], out.stride(-1) != 1
    stored = out.mT if transposed else out
    fits = is_addressable(stored) and stored.shape[-1] * out.element_size() % ALIGNMENT == 0
    target = stored if fits else empty_addressable(stored)
    boxes = ragged(target, target.shape[-1], target.stride(-2), *((128, 64) if transposed else (64, 128)))
    # Half of a joined gate and up has gaps between its matrices.
    has_gaps = k_grouped and target.stride(0) != target.shape[1] * target.stride(1)
    matrix_rows = target.stride(0) // target.stride(1) if has_gaps else None
    row_tiles = blocks.groups * ceil_div(rows, BLOCK) if k_grouped else blocks.capacity
    count = row_tiles * ceil_div(columns, block_n)
    programs = minimum(count, multiprocessors(out.device))
    low = (
        (None, None) if low_rank is None else (narrow(low_rank.left, BLOCK), narrow(low_rank.right, block_n))
    )
    arguments = (
        *(*operands, boxes, *arguments, None if bias is None else bias.contiguous(), bias_scale, *low),
        *(matrix_rows, blocks.counter, blocks.table, blocks.groups, rows, columns),
    )
    constants = (*tiles.hopper_tiles(out.element_size(), block_n), k_grouped)
    launch(out.device, Launch(kernel, programs, arguments, constants, registers=LAUNCH_REGISTERS))
    if not fits:
        stored.copy_(target)
