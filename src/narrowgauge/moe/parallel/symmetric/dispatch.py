"""The dispatch kernel. A source rank casts each token once, and an expert rank pulls it at most once."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.core import elements
from narrowgauge.moe.parallel.symmetric import metadata
from narrowgauge.moe.parallel.symmetric.metadata import Routes
from narrowgauge.quant.blockwise.portable import measure_rows
from narrowgauge.quant.blockwise.rules import apply_factor, choose_scale


class Columns(NamedTuple):
    """Those of one launch, among a row's `width`."""

    first: tl.tensor
    count: tl.tensor
    width: tl.tensor


@triton.jit
def _locate(start: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens, segments and columns of the tile that begins at segment `start` of each token."""
    index = tl.arange(0, CONFIG.tokens * CONFIG.segments)[:, None]
    segment = start + index % CONFIG.segments
    column = segment * CONFIG.segment + tl.arange(0, CONFIG.segment)[None, :]
    # This gives a thread as many codes as it has values, which spares a shuffle.
    return index // CONFIG.segments, segment, tl.max_contiguous(column, [1, tl.constexpr(CONFIG.vector)])


@triton.jit
def _scales(codes: tl.tensor, segments: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    first = codes + CONFIG.tokens * segments * CONFIG.segment
    return first if CONFIG.wire == "mxfp8" else first.to(tl.pointer_type(tl.float32))


@triton.jit
def _encode(values: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    RULE: tl.constexpr = CONFIG.rule
    if CONFIG.rule is None:
        codes, scales = tiles.encode(values, CONFIG)
    else:
        values, amax = measure_rows(values, RULE)
        scales, factor = choose_scale(amax.to(tl.float32, bitcast=True)[:, None], RULE)
        codes = elements.encode(apply_factor(values, factor, RULE), "e4m3", CONFIG.native)
    return codes, scales


@triton.jit
def _publish(
    own: tl.tensor, x: tl.tensor, tokens: tl.tensor, out: tl.tensor, columns: Columns, CONFIG: tl.constexpr
) -> None:
    segments = tl.cdiv(columns.count, CONFIG.segment)
    for start in range(0, segments, CONFIG.segments):
        token, segment, column = _locate(start, CONFIG)
        is_segment = (token < tokens) & (segment < segments)
        mask = is_segment & (column < columns.count)
        values = tl.load(x + token * columns.width + column, mask, other=0, eviction_policy="evict_first")
        if CONFIG.wire is None and CONFIG.rule is None:
            plain = values.to(tl.float32).to(out.dtype.element_ty)
            tl.store(own.to(out.dtype) + token * columns.count + column, plain, mask)
        else:
            codes, scales = _encode(values.to(tl.float32), CONFIG)
            tl.store(own + token * segments * CONFIG.segment + column, codes, is_segment)
            tl.store(_scales(own, segments, CONFIG) + token * segments + segment, scales, is_segment)


@triton.jit
def _pull_tokens(
    channel: Channel,
    routes: Routes,
    out: tl.tensor,
    out_scales: tl.tensor,
    capacity: tl.tensor,
    columns: Columns,
    CONFIG: tl.constexpr,
) -> None:
    theirs = metadata.payload(channel, 0, routes.source, CONFIG)
    segments = tl.cdiv(columns.count, CONFIG.segment)
    for start in range(0, tl.where(routes.max_rows > 0, segments, 0), CONFIG.segments):
        token, segment, column = _locate(start, CONFIG)
        count = tl.where(segment < segments, metadata.count_rows(routes, token), 0)
        if CONFIG.wire is None and CONFIG.rule is None:
            mask = (count > 0) & (column < columns.count)
            values = tl.load(theirs.to(out.dtype) + token * columns.count + column, mask)
        else:
            values = tl.load(theirs + token * segments * CONFIG.segment + column, count > 0)
            scales = tl.load(_scales(theirs, segments, CONFIG) + token * segments + segment, count > 0)
            if CONFIG.rule is None:
                values = tiles.decode(values, scales, CONFIG).to(out.dtype.element_ty)
        for index in range(routes.max_rows):
            row, exists = metadata.row_of(routes, token, index, count, capacity, CONFIG)
            if CONFIG.rule is None:
                targets = out + row * columns.width + columns.first + column
                tl.store(targets, values, exists & (column < columns.count), eviction_policy="evict_first")
            else:
                target = (columns.first // CONFIG.segment + segment).to(tl.int64) * capacity + row
                tl.store(
                    out + target * CONFIG.segment + tl.arange(0, CONFIG.segment)[None, :],
                    values,
                    exists,
                    eviction_policy="evict_first",
                )
                tl.store(out_scales + target, scales, exists)


@triton.jit(do_not_specialize=["destinations", "tokens", "capacity", "tag"])
def portable_dispatch(
    x: tl.tensor,
    destinations: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    first_column: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    CONFIG: tl.constexpr,
) -> None:
    """With a rule, `out` and `out_scales` are a GEMM operand's, with the K-block outermost."""
    channel, columns = channels.begin(state, tag), Columns(first_column, span, width)
    first = tl.program_id(0) * CONFIG.tokens
    max_tokens = first + 1
    while first < max_tokens:
        x_tile = x + first.to(tl.int64) * width + first_column
        _publish(
            metadata.payload(channel, 1, channel.rank, CONFIG), x_tile, tokens - first, out, columns, CONFIG
        )
        channel, words = metadata.exchange(channel, destinations, first, tokens, CONFIG)
        # Each rank starts at another source, so that no link has two readers.
        for shift in range(channel.size):
            routes = metadata.read(channel, words, (channel.rank + shift) % channel.size, first, CONFIG)
            _pull_tokens(channel, routes, out, out_scales, capacity, columns, CONFIG)
        max_tokens = metadata.max_tokens(words)
        first += tl.num_programs(0) * CONFIG.tokens
    if CONFIG.rule is None:
        rounds.close(channel, out, tl.cast(capacity, tl.int64) * width)
    else:
        rounds.close(channel, out_scales, tl.cast(capacity, tl.int64) * tl.cdiv(width, CONFIG.segment))
