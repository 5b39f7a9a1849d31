"""Microscaled GEMMs through torch's own grouped GEMM, on compute capability 10.x. Never run on one."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType

from narrowgauge.core.backend import capability
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.groups import group_bounds, pad_bounds
from narrowgauge.core.operand import Operand
from narrowgauge.gemm.problem import Gemm

_FORMATS = ("mxfp8", "mxfp4", "nvfp4")
# torch's grouped kernels set up one group in each thread of a single block.
_MAX_GROUPS = 1023


@torch.compiler.assume_constant_result
def is_available(device: torch.device, backend: str) -> bool:
    return backend != "reference" and capability(device) // 10 == 10


def takes(problem: Gemm, backend: str) -> bool:
    """Whether torch accepts these operands and this output."""
    a, b, blocks, out, epilogue = problem
    return (
        is_available(out.device, backend)
        and a.format == b.format
        and a.format in _FORMATS
        and all(_is_operand(cast) for cast in (a, b))
        and b.data.shape[-2] % 16 == 0
        and out.dtype == torch.bfloat16
        and epilogue.bias is None
        and epilogue.low_rank is None
        and blocks.rows > 0
        and blocks.groups <= _MAX_GROUPS
    )


def gemm(problem: Gemm) -> None:
    """torch leaves the tail unwritten, and does not promise zeros for an empty group."""
    a, b, blocks, out, _ = problem
    ends = blocks.ends()
    if problem.is_k_grouped:
        padded = pad_bounds(group_bounds(ends, blocks.rows), FORMATS[a.format].length)[:-1]
        is_written, ends = padded.diff()[:, None, None] > 0, padded[1:].int()
    else:
        is_written = torch.arange(blocks.rows, device=out.device)[:, None] < ends[-1]
    result = _multiply(a, b, ends)
    result = result if a.row_scale is None else result.mul_(a.row_scale[:, None])
    torch.where(is_written, result, out.new_zeros(()), out=out)


def _is_operand(cast: Operand) -> bool:
    return (
        cast.swizzled
        and cast.data.numel() > 0
        and (cast.data.shape[-1] | cast.data.data_ptr() | cast.scale.data_ptr()) % 16 == 0
        and (cast.decode_scale is not None) == FORMATS[cast.format].has_tensor_scale
    )


def _multiply(a: Operand, b: Operand, ends: Tensor) -> Tensor:
    spec = FORMATS[a.format]
    kinds = [ScalingType.BlockWise1x32]
    swizzles = [SwizzleType.SWIZZLE_32_4_4]
    if spec.has_tensor_scale:
        kinds = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
        swizzles.append(SwizzleType.NO_SWIZZLE)
    a_scales, b_scales = (
        [cast.scale.view(spec.scale), *([] if cast.decode_scale is None else [cast.decode_scale])]
        for cast in (a, b)
    )
    left, right = a.data.view(spec.element.dtype), b.data.view(spec.element.dtype).mT
    return functional.scaled_grouped_mm(  # type: ignore[attr-defined]
        left, right, a_scales, kinds, b_scales, kinds, swizzles, swizzles, offs=ends
    )
