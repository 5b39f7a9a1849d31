"""Kernels that run along a sequence: a short convolution, and the delta rule."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.core.formats import ceil_div, next_power_of_two
from narrowgauge.runtime.launch import Launch, launch

_CONVOLVED_TILE = (4, 512)
# Columns of a head's state that one program holds in its registers.
_STATE_COLUMNS = 16


@triton.jit
def convolve_chunks(
    x: tl.tensor,
    halos: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, BLOCK_N)
    chunk = (tl.program_id(0) // tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    position = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (chunk < chunks) & (position < length)
    x += chunk * length
    weight += chunk // 2 % channels * TAPS
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for tap in tl.static_range(TAPS):
        source = position + tap - (TAPS - 1)
        values = tl.load(x + source, inside & (source >= 0), other=0.0)
        if tl.program_id(0) % tiles * BLOCK_N < TAPS - 1:
            values += tl.load(halos + (chunk + 1) * (TAPS - 1) + source, inside & (source < 0), other=0.0)
        total += values.to(tl.float32) * tl.load(weight + tap, chunk < chunks, other=0.0).to(tl.float32)
    tl.store(out + chunk * length + position, total.to(out.dtype.element_ty), inside)


@triton.jit
def run_delta_rule(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    DECAYS_BY_ROW: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A state's columns never meet, so each program takes a few through the whole sequence."""
    tiles = tl.cdiv(values, BLOCK_V)
    sequence = tl.program_id(0) // tiles
    row = tl.arange(0, BLOCK_K)[None, :]
    column = tl.program_id(0) % tiles * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    first = (sequence // heads).to(tl.int64) * tokens * heads + sequence % heads
    state = tl.zeros([BLOCK_V, BLOCK_K], tl.float32)
    for token in tl.range(tokens, num_stages=3):
        at = first + token * heads
        key = tl.load(k + at * keys + row, row < keys, other=0.0)
        if DECAYS_BY_ROW:
            state *= tl.load(decay + at * keys + row, row < keys, other=0.0)
        else:
            state *= tl.load(decay + at)
        value = tl.load(v + at * values + column, column < values, other=0.0).to(tl.float32)
        state += (value - tl.sum(state * key, 1)[:, None]) * tl.load(beta + at) * key
        result = tl.sum(state * tl.load(q + at * keys + row, row < keys, other=0.0), 1)[:, None]
        tl.store(out + at * values + column, result.to(out.dtype.element_ty), column < values)


def convolve(x: Tensor, halos: Tensor, weight: Tensor) -> Tensor:
    """x has two chunks for each channel, and `halos` what precedes each."""
    batch, channels, positions = x.shape
    chunks, length = 2 * batch * channels, positions // 2
    out = x.new_empty(x.shape)
    arguments = (x.contiguous(), halos.contiguous(), weight.contiguous(), out, chunks, channels, length)
    programs = ceil_div(chunks, _CONVOLVED_TILE[0]) * ceil_div(length, _CONVOLVED_TILE[1])
    launch(x.device, Launch(convolve_chunks, programs, arguments, (weight.shape[2], *_CONVOLVED_TILE)))
    return out


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """As the references' `recur`."""
    batch, tokens, heads, keys = q.shape
    values = v.shape[3]
    out = v.new_empty(v.shape)
    arguments = (*(each.contiguous() for each in (q, k, v, decay, beta)), out, tokens, heads, keys, values)
    constants = (decay.shape[3] > 1, next_power_of_two(keys), _STATE_COLUMNS)
    programs = batch * heads * ceil_div(values, _STATE_COLUMNS)
    launch(q.device, Launch(run_delta_rule, programs, arguments, constants))
    return out
