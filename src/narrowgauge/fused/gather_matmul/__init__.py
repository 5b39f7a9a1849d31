"""`all_gather(a) @ b`. The paths that ranks take must agree, so they depend only on a."""

import torch
from torch import Tensor

from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import Member
from narrowgauge.core.formats import BLOCK, E4M3, round_up
from narrowgauge.core.groups import plan_blocks
from narrowgauge.core.panels import as_panels, empty_panels
from narrowgauge.gemm.products import products
from narrowgauge.quant import quantize
from narrowgauge.quant.blockwise.cast import cast_fp8

_GATHER = Call(gather_dim=0)


def bf16(member: Member, a: Tensor, b: Tensor, out: Tensor, backend: str) -> None:
    transport = member.kernels(a.device, backend)
    if (
        transport is not None
        and backend == "hopper"
        and a.itemsize == 2
        and a.numel()
        and a.shape[1] % 16 == 0
    ):
        from narrowgauge.fused.gather_matmul import hopper

        hopper.bf16(transport, a, b, out)
    else:
        torch.mm(member.transport(a.device, backend).dense(a, _GATHER), b, out=out)


def fp8(member: Member, a: Tensor, b: Tensor, out: Tensor, backend: str) -> None:
    transport, (rows, depth) = member.kernels(a.device, backend), (len(out), round_up(a.shape[1], BLOCK))
    right = empty_panels(b, 1, b.shape[1], len(b), BLOCK)
    cast_fp8(b[None], None, right, backend=backend)
    a = a if a.shape[1] == depth else torch.nn.functional.pad(a, (0, depth - a.shape[1]))
    if transport is None or not a.numel():
        cast, gather = quantize(a, "fp8_1x128"), member.transport(a.device, backend).dense
        left = as_panels(gather(cast.data, _GATHER)[None], gather(cast.scale, _GATHER)[None], 1)
    else:
        from narrowgauge.fused.gather_matmul import fetching

        codes, scales = (
            a.new_empty((rows, depth), dtype=E4M3),
            a.new_empty((depth // BLOCK, rows), dtype=torch.float32),
        )
        left = as_panels(codes[None], scales.T[None], 1)
        if backend == "hopper":
            from narrowgauge.fused.gather_matmul import hopper

            hopper.fp8(transport, a, codes, left, right, out)
            return
        fetching.fetch(transport, a, codes, scales, None, transport.workspace.blocks)
    offs = a.new_full((1,), rows, dtype=torch.int32)
    products(backend).fp8_mm(left, right, plan_blocks(offs, rows, backend), None, out)
