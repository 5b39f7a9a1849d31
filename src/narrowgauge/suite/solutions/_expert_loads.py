"""How often a router chooses each expert, and how much probability it gives it, in one pass over logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div, next_power_of_two
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.vocab.kernels import ordered_bits

_TILE_ELEMENTS, _ROWS_OF_PROGRAM = 2048, 256
# A 16-bit float leaves at least 13 low bits of a float32 unused.
_SPARE = tl.constexpr(2**13)


@triton.jit
def _is_among_largest(logits: tl.tensor, expert: tl.tensor, K: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """Integers that order like the logits, with ties going to the first expert, need one maximum a choice."""
    keys = ordered_bits(logits)
    keys = (keys.to(tl.int64) << 32) - expert if WIDE else keys - expert
    lowest: tl.constexpr = -(2**63 - 1) if WIDE else -(2**31 - 1)
    last = tl.max(keys, 1, keep_dims=True)
    for _ in range(K - 1):
        last = tl.max(tl.where(keys < last, keys, lowest), 1, keep_dims=True)
    return keys >= last


@triton.jit(do_not_specialize=["rows", "mask_length"])
def sum_expert_loads(
    logits: tl.tensor,
    mask: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    mask_length: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    wide: tl.constexpr = logits.dtype.element_ty.primitive_bitwidth > 16 or WIDTH > _SPARE
    first, expert = tl.program_id(0).to(tl.int64) * SPAN, tl.arange(0, WIDTH)[None, :]
    chosen, probabilities = tl.zeros([HEIGHT, WIDTH], tl.float32), tl.zeros([HEIGHT, WIDTH], tl.float32)
    for step in range(0, tl.minimum(rows - first, SPAN).to(tl.int32), HEIGHT):
        row = first + step + tl.arange(0, HEIGHT)[:, None]
        weight = (row < rows).to(tl.float32)
        if mask is not None:
            weight = tl.load(mask + row.to(rows.dtype) % mask_length, row < rows, other=0).to(tl.float32)
        # Padding is never read, so it may hold NaN.
        values = tl.load(logits + row * EXPERTS + expert, (weight != 0) & (expert < EXPERTS), other=0.0)
        values = tl.where(expert < EXPERTS, values.to(tl.float32), -float("inf"))
        powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
        probabilities += powers * (weight / tl.sum(powers, 1, keep_dims=True))
        chosen += tl.where(_is_among_largest(values, expert, K, wide), weight, 0.0)
    own = sums + tl.program_id(0).to(tl.int64) * 2 * EXPERTS + expert
    tl.store(own, tl.sum(chosen, 0, keep_dims=True), expert < EXPERTS)
    tl.store(own + EXPERTS, tl.sum(probabilities, 0, keep_dims=True), expert < EXPERTS)


def sum_loads(logits: Tensor, top_k: int, mask: Tensor | None) -> Tensor:
    """(2, E): each expert's choices, then its probabilities. `mask` weighs the rows, over and over."""
    rows, experts = logits.shape
    if mask is not None and (mask.numel() == 0 or rows % mask.numel()):
        raise ValueError(f"the mask's size must divide the {rows} rows of logits; got {tuple(mask.shape)}")
    width = next_power_of_two(experts)
    height = min(max(_TILE_ELEMENTS // width, 1), _ROWS_OF_PROGRAM)
    sums = logits.new_empty((ceil_div(rows, _ROWS_OF_PROGRAM), 2, experts), dtype=torch.float32)
    mask, mask_length = (None, 0) if mask is None else (mask.contiguous(), mask.numel())
    arguments = (logits.contiguous(), mask, sums, rows, mask_length)
    constants = (experts, top_k, height, width, _ROWS_OF_PROGRAM)
    launch(logits.device, Launch(sum_expert_loads, len(sums), arguments, constants, stages=1))
    return sums.sum(0)
