"""The tiles and rounds of dispatch and combine, as pure functions of what all ranks agree on.

In a round, block b of every rank takes the same range of its own tokens. Its staging buffer then holds:

    header words   an int64 from each of MAX_RANKS source ranks
    routes         `route_words` int32s from each of them (`metadata.py`), padded to `header_bytes`
    payload        dispatch: this rank's tokens, which expert ranks pull
                   combine: (expert ranks, tokens, columns) partial sums, which expert ranks push
"""

import functools
from dataclasses import dataclass

import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.symmetric.heuristics import WARPS
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import BLOCK, ceil_div, next_power_of_two, round_up
from narrowgauge.runtime.launch import constants

ROW_BITS = 28
_MOST_SLOTS_IN_A_ROUND = 512
# What a block stages between barriers.
_DISPATCH_ROUND_BYTES, _COMBINE_ROUND_BYTES = 2**16, 7 * 2**15
# The 16-byte loads that a thread has in flight. Each element of a row that is not aligned is one of its own.
_DISPATCH_LOADS, _COMBINE_LOADS, _UNALIGNED_LOADS = 4, 16, 8
_MOST_ROWS_AT_ONCE = 4


@dataclass(frozen=True)
class Round:
    top_k: int
    tokens: int

    @property
    def block_top_k(self) -> int:
        return next_power_of_two(self.top_k)

    @property
    def route_words(self) -> int:
        """int32s: each token's count of rows, then its first row, its second, and so on."""
        return self.tokens * (self.top_k + 1)

    @property
    def header_bytes(self) -> int:
        return round_up(layout.MAX_RANKS * (8 + 4 * self.route_words), 128)

    def longest_span(self, width: int, column_bytes: float) -> int:
        """The most columns of one launch. Only a round of one token can be too wide for a buffer."""
        fitting = int((layout.BUFFER_BYTES - self.header_bytes) / column_bytes) // BLOCK * BLOCK
        return fitting if self.tokens == 1 else max(width, 1)


@dataclass(frozen=True)
class DispatchConfig(Round):
    """A tile has `segments` segments of each of the round's tokens."""

    segments: int
    segment: int  # elements; they share a scale, if there is one
    vector: int  # contiguous elements in a thread
    wire: str | None
    rule: str | None  # of `cast_fp8`, for codes that stay codes
    native: bool


@dataclass(frozen=True)
class SumTile:
    """A tile is one load for each thread, so that a thread serves one token and keeps to its addresses.

    A step loads `strips` tiles side by side, from each of `terms` rows that are added up.
    """

    block_rows: int
    block_cols: int
    strips: int
    terms: int

    @property
    def each_strip(self) -> tl.tuple:
        return constants(self.strips)

    @property
    def each_term(self) -> tl.tuple:
        return constants(self.terms)


@functools.cache
def for_dispatch(
    top_k: int, width: int, item_bytes: int, wire: str | None, rule: str | None, native: bool
) -> tuple[DispatchConfig, int]:
    """With the most columns of one launch. `item_bytes` are those of a received element."""
    block = BLOCK if rule else WIRES[wire].length if wire else 0
    staged_bytes = 1 if block else item_bytes
    tile = 32 * WARPS * (_UNALIGNED_LOADS if width % 16 else _DISPATCH_LOADS * 16 // max(item_bytes, 2))
    tokens = min(_count_tokens(top_k, width * staged_bytes, _DISPATCH_ROUND_BYTES), tile // (block or 1))
    columns = max(min(next_power_of_two(width), tile // tokens), block)
    segment = block or columns
    config = DispatchConfig(
        top_k, tokens, columns // segment, segment, min(16 // item_bytes, segment), wire, rule, native
    )
    return config, config.longest_span(width, staged_bytes + (1 / 32 if block else 0))


@functools.cache
def for_combine(
    top_k: int, width: int, item_bytes: int, parts: int, ranks: int
) -> tuple[tuple[Round, SumTile, SumTile], int]:
    """The round, the expert ranks' tile and the source ranks' tile; and the columns of one launch."""
    config = Round(top_k, _count_tokens(top_k, ranks * width * item_bytes, _COMBINE_ROUND_BYTES))
    vector, loads = (1, _UNALIGNED_LOADS) if width % 16 else (16 // item_bytes, _COMBINE_LOADS)

    def sum_tile(sums: int, terms: int, loads: int) -> SumTile:
        tile, columns = 32 * WARPS * vector, next_power_of_two(width)
        block_rows = min(next_power_of_two(sums), tile // min(columns, 32 * vector))
        block_cols = min(columns, tile // block_rows)
        return SumTile(
            block_rows, block_cols, max(min(loads // terms, 4, ceil_div(width, block_cols)), 1), terms
        )

    rows = sum_tile(ranks * config.tokens, min(top_k, _MOST_ROWS_AT_ONCE), loads // parts)
    expert_ranks = sum_tile(config.tokens, ranks, loads)
    return (config, rows, expert_ranks), config.longest_span(width, ranks * item_bytes)


def _count_tokens(top_k: int, token_bytes: int, round_bytes: int) -> int:
    fitting = min(round_bytes // max(token_bytes, 1), _MOST_SLOTS_IN_A_ROUND // top_k)
    tokens = 1 << max(fitting, 1).bit_length() - 1
    is_too_full = Round(top_k, tokens).header_bytes + tokens * token_bytes > layout.BUFFER_BYTES
    return max(tokens // 2, 1) if is_too_full else tokens
