"""The one entry to the grouped GEMM, which finds the kernel that takes a problem."""

import torch
from torch import Tensor

from narrowgauge.core.backend import implementation
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import BF16, Operand, as_bf16
from narrowgauge.gemm import blackwell
from narrowgauge.gemm.problem import Epilogue, Gemm, Streamed
from narrowgauge.quant.micro.cast import decode_micro
from narrowgauge.runtime.context import log
from narrowgauge.runtime.op import SHAPES_ONLY

NO_EPILOGUE = Epilogue()


def gemm(
    a: Operand,
    b: Operand | Streamed,
    blocks: RowBlocks,
    out: Tensor,
    backend: str,
    *,
    epilogue: Epilogue = NO_EPILOGUE,
) -> None:
    """As `Gemm` describes. Microscaled operands with groups must have been cast in these."""
    if backend == SHAPES_ONLY:
        return
    if isinstance(b, Streamed):
        from narrowgauge.gemm import few_rows

        return few_rows.gemm(a.values, b.weight, blocks, out, epilogue)
    if out.stride(-1) != 1 and not a.is_blockwise:
        a, b, out = b, a, out.mT
    problem = Gemm(a, b, blocks, out, epilogue)
    if not a.is_blockwise and (a.format, b.format) != (BF16, BF16):
        if blackwell.takes(problem, backend):
            return blackwell.gemm(problem)
        problem = _decoded(problem, backend)
    elif scales := [each.decode_scale for each in (a, b) if each.decode_scale is not None]:
        product = scales[0] if len(scales) == 1 else scales[0].clone().mul_(scales[1])
        problem = Gemm(a, b, blocks, out, epilogue._replace(group_scale=product))
    kernels = implementation("narrowgauge.gemm", backend)
    if backend == "hopper" and (reason := kernels.decline(problem)) is not None:
        log.debug("the portable GEMM stands in for Hopper's, because %s", reason)
        kernels = implementation("narrowgauge.gemm", "triton")
    kernels.gemm(problem)


def sum_groups(x: Tensor, blocks: RowBlocks, out: Tensor, backend: str, *, of_blocks: bool = False) -> None:
    """`out[g] = x[rows of g].sum(0)`: a bias's gradient. With `of_blocks`, x has a row for each row block."""
    implementation("narrowgauge.gemm", backend).sum_groups(x, blocks, out, of_blocks)


def decode_rows(a: Operand, ends: Tensor | None, backend: str) -> tuple[Operand, Tensor | None]:
    """A microscaled matrix that was cast in these groups, in bfloat16, and each row's second scale."""
    rows = a.data.shape[0]
    row_scale = None if a.decode_scale is None else a.data.new_empty(rows, dtype=torch.float32)
    x = decode_micro(a, (rows, a.length), -1, ends, backend, row_scale)
    return as_bf16(x), row_scale if row_scale is None or a.row_scale is None else row_scale.mul_(a.row_scale)


def _decoded(problem: Gemm, backend: str) -> Gemm:
    """Tensor cores before Blackwell's have no microscaling, but its values are exact in bfloat16."""
    a, b, blocks, out, epilogue = problem
    if problem.is_k_grouped:
        epilogue = epilogue._replace(group_scale=b.decode_scale if a.format == BF16 else a.decode_scale)
        a, b = (
            _decode_colwise(each, blocks, size, backend)
            for each, size in ((a, out.shape[1]), (b, out.shape[2]))
        )
        return Gemm(a, b, blocks, out, epilogue)
    if a.format != BF16:
        a, row_scale = decode_rows(a, blocks.ends(), backend)
        epilogue = epilogue._replace(row_scale=row_scale)
    epilogue = epilogue._replace(group_scale=b.decode_scale)
    if b.format == BF16:
        # A frozen weight's K is not padded to whole blocks.
        return Gemm(as_bf16(a.values[:, : b.values.shape[2]]), b, blocks, out, epilogue)
    shape = (blocks.groups, b.data.shape[1], out.shape[1] if b.transposed else a.values.shape[1])
    w = as_bf16(decode_micro(b, shape, -1, None, backend), transposed=b.transposed)
    return Gemm(a, w, blocks, out, epilogue)


def _decode_colwise(operand: Operand, blocks: RowBlocks, width: int, backend: str) -> Operand:
    if operand.format == BF16:
        return operand
    x = decode_micro(operand, (blocks.rows, width), -1 if operand.transposed else -2, blocks.ends(), backend)
    # These scales run along K, so no epilogue could apply them.
    x = x if operand.row_scale is None else x.mul_(operand.row_scale[:, None])
    return as_bf16(x, transposed=True)
