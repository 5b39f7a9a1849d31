"""`all_gather(a) @ b`. The paths that ranks take must agree, so they depend only on a."""

import torch
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import Member
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.operand import Operand, as_blockwise, empty_blockwise
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.gemm.backends import gemm
from narrowgauge.quant import quantize
from narrowgauge.quant.blockwise.cast import cast_fp8


def _count_bytes(member: Member, a: Tensor, b: Tensor, is_fp8: bool, *_: object) -> int:
    return traffic.bytes_on_wire(a.numel(), a.itemsize, "fp8" if is_fp8 else None) * (member.size - 1)


@traffic.counted(_count_bytes)
def multiply(member: Member, a: Tensor, b: Tensor, is_fp8: bool, out: Tensor, backend: str) -> None:
    transport, gather = member.kernels(a.device, backend), member.transport(a.device, backend).dense
    overlaps = backend == "hopper" and a.numel() > 0 and (is_fp8 or (a.itemsize == 2 and len(b) % 32 == 0))
    if transport is not None and overlaps and not b.shape[1]:
        # The peers still need this rank's kernel, which cannot do without columns.
        multiply(member, a, b.new_zeros(len(b), 8), is_fp8, out.new_empty(*out.shape[:-1], 8), backend)
        return
    about, a, out = (a.shape, a.dtype), a.flatten(0, -2), out.flatten(0, -2)
    right: Tensor | Operand = b
    scales = None
    if is_fp8:
        right = empty_blockwise(b, 1, b.shape[1], len(b), BLOCK)
        cast_fp8(b[None], None, right, backend=backend)
        padded = torch.nn.functional.pad(a, (0, -len(b) % BLOCK)) if len(b) % BLOCK else a
        cast = quantize(padded, "fp8_1x128")
        # The GEMM wants its scales with the K-block outermost.
        a, scales = cast.data, gather(cast.scale.T, Call(gather_dim=1, about=about)).T
    if transport is not None and overlaps:
        from narrowgauge.fused.gather_matmul import hopper

        hopper.multiply(transport, a, right, scales, out, about)
    elif isinstance(right, Operand) and scales is not None:
        left = as_blockwise(gather(a, Call(gather_dim=0, about=about))[None], scales[None], 1)
        offs = scales.new_full((1,), len(out), dtype=torch.int32)
        gemm(left, right, plan_blocks(offs, len(out), backend), out, backend)
    else:
        torch.mm(gather(a, Call(gather_dim=0, about=about)), b, out=out)
