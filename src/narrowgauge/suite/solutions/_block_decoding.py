"""Decoding elements that have a scale for each run of any length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.elements import decode, reads_fp8
from narrowgauge.core.formats import E4M3, ceil_div
from narrowgauge.runtime.launch import Launch, launch

_TILE = 2048


@triton.jit
def decode_runs(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    RUN: tl.constexpr,
    NATIVE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(codes + index, index < count)
    if codes.dtype.element_ty == tl.uint8:
        values = decode(values, "e4m3", NATIVE)
    scale = tl.load(scales + index // RUN, index < count)
    tl.store(out + index, values.to(tl.float32) * scale.to(tl.float32), index < count)


def decode_in_one_pass(codes: Tensor, scales: Tensor, block_size: int) -> Tensor:
    out = codes.new_empty(codes.shape, dtype=torch.float32)
    codes = codes.view(torch.uint8) if codes.dtype == E4M3 else codes
    arguments = (codes.contiguous(), scales.contiguous(), out, out.numel())
    constants = (block_size, reads_fp8(out.device), _TILE)
    launch(out.device, Launch(decode_runs, ceil_div(out.numel(), _TILE), arguments, constants))
    return out
