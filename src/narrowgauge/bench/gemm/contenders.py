"""What is timed: narrowgauge and its peers, each behind the same small interface."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from narrowgauge.bench.gemm.cases import BF16_TOLERANCE, FP8_TOLERANCE, Case
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.operand import Operand, empty_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm import grouped_mm, scaled_grouped_mm
from narrowgauge.gemm.backends import gemm
from narrowgauge.quant import quantize
from narrowgauge.quant.blockwise.cast import cast_fp8


class Contender(NamedTuple):
    name: str
    case: Case
    tolerance: float
    call: Callable[[], Mapping[str, torch.Tensor]]  # returns any of "out", "dx" and "dw"


def training_steps(case: Case, peers: list[str]) -> Iterator[Contender]:
    """Forward and backward from bf16 tensors, with every cast counted."""
    yield _step(
        "torch bf16", case, BF16_TOLERANCE, lambda x, w, offs: torch.nn.functional.grouped_mm(x, w, offs=offs)
    )
    yield _step("fp8", case, FP8_TOLERANCE, lambda x, w, offs: grouped_mm(x, w, offs, recipe="fp8"))
    yield _step("mxfp8", case, FP8_TOLERANCE, lambda x, w, offs: grouped_mm(x, w, offs, recipe="mxfp8"))
    yield _step("bf16", case, BF16_TOLERANCE, lambda x, w, offs: grouped_mm(x, w, offs, recipe="bf16"))
    if "torchao" in peers:
        from torchao.prototype.moe_training.fp8_grouped_mm import (
            _to_fp8_rowwise_then_scaled_grouped_mm as rowwise,
        )

        torch.compiler.reset()
        compiled = torch.compile(
            lambda x, w, offs: rowwise(x, w, offs, pad_token_groups_for_grouped_mm=False)
        )
        yield _step("torchao", case.aligned(16), FP8_TOLERANCE, compiled)


def _step(name: str, case: Case, tolerance: float, multiply: Callable[..., torch.Tensor]) -> Contender:
    offs = case.offs()

    def call() -> dict[str, torch.Tensor]:
        out = multiply(case.x, case.w, offs)
        dx, dw = torch.autograd.grad(out, (case.x, case.w), case.grad)
        return {"out": out, "dx": dx, "dw": dw}

    return Contender(name, case, tolerance, call)


def kernels(case: Case, peers: list[str]) -> Iterator[Contender]:
    """Single GEMMs on operands cast beforehand, and on the aligned groups that DeepGEMM needs."""
    case = case.aligned(BLOCK)
    x, w, grad = case.x.detach(), case.w.detach(), case.grad
    (rows, inputs), (groups, _, outputs) = x.shape, w.shape
    backend = choose_backend(x.device)
    blocks = plan_blocks(case.offs(), rows, backend)
    x_rows, x_columns = _cast_targets(x, blocks.capacity)
    w_rows = empty_blockwise(w, groups, outputs, inputs, BLOCK)
    grad_columns = empty_blockwise(grad, 1, outputs, blocks.capacity * BLOCK, 1)
    cast_fp8(x, x_rows, x_columns, backend=backend, blocks=blocks)
    cast_fp8(w.mT, w_rows, None, backend=backend)
    cast_fp8(grad, None, grad_columns, backend=backend, blocks=blocks)
    out, dw = torch.empty_like(grad), w.new_empty((groups, outputs, inputs))

    def forward() -> dict[str, torch.Tensor]:
        gemm(x_rows, w_rows, blocks, out, backend)
        return {"out": out}

    def weight_grad() -> dict[str, torch.Tensor]:
        gemm(grad_columns, x_columns, blocks, dw, backend)
        return {"dw": dw.mT}

    yield Contender("forward", case, FP8_TOLERANCE, forward)
    yield Contender("wgrad", case, FP8_TOLERANCE, weight_grad)
    if "deepgemm" in peers:
        yield _deepgemm_forward(case)
        yield _deepgemm_weight_grad(case)


def nvfp4_gemms(case: Case, peers: list[str]) -> Iterator[Contender]:
    """`scaled_grouped_mm`, decoding included, held to the product of its own operands."""
    x, w, offs = case.x.detach(), case.w.detach(), case.offs()
    qx, qw = quantize(x, "nvfp4", offs=offs, swizzle=True), quantize(w, "nvfp4", dim=-2, swizzle=True)
    yield Contender(
        "torch forward",
        case,
        BF16_TOLERANCE,
        lambda: {"out": torch.nn.functional.grouped_mm(x, w, offs=offs)},
    )
    decoded = case._replace(x=qx.dequantize(), w=qw.dequantize())
    yield Contender("nvfp4", decoded, BF16_TOLERANCE, lambda: {"out": scaled_grouped_mm(qx, qw, offs)})


def casts(case: Case) -> dict[str, Callable[[], object]]:
    """The two casts of a step that read activations, and copies that move the same four bytes an element."""
    x, grad = case.x.detach(), case.grad
    backend = choose_backend(x.device)
    blocks = plan_blocks(case.offs(), x.shape[0], backend)
    x_targets, grad_targets = _cast_targets(x, blocks.capacity), _cast_targets(grad, blocks.capacity, 1)
    x_copy, grad_copy = torch.empty_like(x), torch.empty_like(grad)
    return {
        "cast x": lambda: cast_fp8(x, *x_targets, backend=backend, blocks=blocks),
        "copy x": lambda: x_copy.copy_(x),
        "cast grad": lambda: cast_fp8(grad, *grad_targets, backend=backend, blocks=blocks),
        "copy grad": lambda: grad_copy.copy_(grad),
    }


def _cast_targets(x: torch.Tensor, blocks: int, column_height: int = BLOCK) -> tuple[Operand, Operand]:
    rows, columns = x.shape
    return empty_blockwise(x, 1, rows, columns, 1), empty_blockwise(
        x, 1, columns, blocks * BLOCK, column_height
    )


def _deepgemm_forward(case: Case) -> Contender:
    import deep_gemm

    # Swizzled scales are already in DeepGEMM's order, so it launches nothing but its GEMM.
    x, w = quantize(case.x, "fp8_1x128", swizzle=True), quantize(case.w.mT, "fp8_128x128")
    row = torch.arange(case.x.shape[0], dtype=torch.int32, device=case.x.device)
    group_of_row = torch.searchsorted(case.offs(), row, right=True, out_int32=True)
    out = torch.empty_like(case.grad)

    def call() -> dict[str, torch.Tensor]:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x.data, x.scale), (w.data, w.scale), out, group_of_row)
        return {"out": out}

    return Contender("DeepGEMM forward", case, FP8_TOLERANCE, call)


def _deepgemm_weight_grad(case: Case) -> Contender:
    import deep_gemm

    def operand(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        q = quantize(tensor, "fp8_1x128", dim=-2, swizzle=True)
        return torch.cat([q.data[rows].T.flatten() for rows in case.rows()]), q.scale

    grad, x = operand(case.grad), operand(case.x)
    sizes = [rows.stop - rows.start for rows in case.rows()]
    device_sizes = torch.tensor(sizes, dtype=torch.int32, device=case.x.device)
    # It can only add to a float32 buffer, so just its first result is the gradient.
    dw = torch.zeros(case.w.mT.shape, device=case.x.device)

    def call() -> dict[str, torch.Tensor]:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(grad, x, dw, sizes, device_sizes, dw)
        return {"dw": dw.mT}

    return Contender("DeepGEMM wgrad", case, FP8_TOLERANCE, call)
