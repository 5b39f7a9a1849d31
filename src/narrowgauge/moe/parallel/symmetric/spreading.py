"""The dispatch kernel. A home casts each token once, and an owner that needs it fetches it once."""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowgauge.comm.kernels import channels, rounds, tiles
from narrowgauge.comm.kernels.channels import Channel
from narrowgauge.core import elements
from narrowgauge.moe.parallel.symmetric import notices
from narrowgauge.moe.parallel.symmetric.notices import Notice
from narrowgauge.quant.blockwise.portable import measure_rows
from narrowgauge.quant.blockwise.rules import apply_factor, choose_scale


class Columns(NamedTuple):
    """Those of one launch, among a row's `width`."""

    first: tl.tensor
    count: tl.tensor
    width: tl.tensor


@triton.jit
def _locate(start: tl.tensor, METHOD: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the tile at line `start` of each token: the tokens, their lines, and those lines' columns."""
    index = tl.arange(0, METHOD.tokens * METHOD.lines)[:, None]
    line = start + index % METHOD.lines
    column = line * METHOD.line + tl.arange(0, METHOD.line)[None, :]
    # This gives a thread as many codes as it has values, which spares a shuffle.
    return index // METHOD.lines, line, tl.max_contiguous(column, [1, tl.constexpr(METHOD.vector)])


@triton.jit
def _scales(codes: tl.tensor, lines: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    first = codes + METHOD.tokens * lines * METHOD.line
    return first if METHOD.wire == "mxfp8" else first.to(tl.pointer_type(tl.float32))


@triton.jit
def _encode(values: tl.tensor, METHOD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    RULE: tl.constexpr = METHOD.rule
    if METHOD.rule is None:
        codes, scales = tiles.encode(values, METHOD)
    else:
        values, amax = measure_rows(values, RULE)
        scales, factor = choose_scale(amax.to(tl.float32, bitcast=True)[:, None], RULE)
        codes = elements.encode(apply_factor(values, factor, RULE), "e4m3", METHOD.native)
    return codes, scales


@triton.jit
def _offer(
    own: tl.tensor, x: tl.tensor, tokens: tl.tensor, out: tl.tensor, columns: Columns, METHOD: tl.constexpr
) -> None:
    lines = tl.cdiv(columns.count, METHOD.line)
    for start in range(0, lines, METHOD.lines):
        token, line, column = _locate(start, METHOD)
        is_line = (token < tokens) & (line < lines)
        inside = is_line & (column < columns.count)
        values = tl.load(x + token * columns.width + column, inside, other=0, eviction_policy="evict_first")
        if METHOD.wire is None and METHOD.rule is None:
            plain = values.to(tl.float32).to(out.dtype.element_ty)
            tl.store(own.to(out.dtype) + token * columns.count + column, plain, inside)
        else:
            codes, scales = _encode(values.to(tl.float32), METHOD)
            tl.store(own + token * lines * METHOD.line + column, codes, is_line)
            tl.store(_scales(own, lines, METHOD) + token * lines + line, scales, is_line)


@triton.jit
def _deliver(
    channel: Channel,
    notice: Notice,
    out: tl.tensor,
    out_scales: tl.tensor,
    capacity: tl.tensor,
    columns: Columns,
    METHOD: tl.constexpr,
) -> None:
    theirs, lines = notices.staged(channel, 0, notice.home, METHOD), tl.cdiv(columns.count, METHOD.line)
    for start in range(0, tl.where(notice.most_rows > 0, lines, 0), METHOD.lines):
        token, line, column = _locate(start, METHOD)
        count = tl.where(line < lines, notices.count_rows(notice, token), 0)
        if METHOD.wire is None and METHOD.rule is None:
            inside = (count > 0) & (column < columns.count)
            values = tl.load(theirs.to(out.dtype) + token * columns.count + column, inside)
        else:
            values = tl.load(theirs + token * lines * METHOD.line + column, count > 0)
            scales = tl.load(_scales(theirs, lines, METHOD) + token * lines + line, count > 0)
            if METHOD.rule is None:
                values = tiles.decode(values, scales, METHOD).to(out.dtype.element_ty)
        for index in range(notice.most_rows):
            row, exists = notices.row_of(notice, token, index, count, capacity, METHOD)
            if METHOD.rule is None:
                targets = out + row * columns.width + columns.first + column
                tl.store(targets, values, exists & (column < columns.count), eviction_policy="evict_first")
            else:
                target = (columns.first // METHOD.line + line).to(tl.int64) * capacity + row
                tl.store(
                    out + target * METHOD.line + tl.arange(0, METHOD.line)[None, :],
                    values,
                    exists,
                    eviction_policy="evict_first",
                )
                tl.store(out_scales + target, scales, exists)


@triton.jit(do_not_specialize=["places", "tokens", "capacity", "tag"])
def portable_spread(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    first_column: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    METHOD: tl.constexpr,
) -> None:
    """With a rule, `out` and `out_scales` are panels."""
    channel, columns = channels.begin(state, tag), Columns(first_column, span, width)
    first = tl.program_id(0) * METHOD.tokens
    most_tokens = first + 1
    while first < most_tokens:
        corner = x + first.to(tl.int64) * width + first_column
        _offer(notices.staged(channel, 1, channel.rank, METHOD), corner, tokens - first, out, columns, METHOD)
        channel, words = notices.meet(channel, places, first, tokens, METHOD)
        # Each rank starts at another home, so that no link has two readers.
        for turn in range(channel.size):
            notice = notices.read(channel, words, (channel.rank + turn) % channel.size, first, METHOD)
            _deliver(channel, notice, out, out_scales, capacity, columns, METHOD)
        most_tokens = notices.most_tokens(words)
        first += tl.num_programs(0) * METHOD.tokens
    if METHOD.rule is None:
        rounds.close(channel, out, tl.cast(capacity, tl.int64) * width)
    else:
        rounds.close(channel, out_scales, tl.cast(capacity, tl.int64) * tl.cdiv(width, METHOD.line))
