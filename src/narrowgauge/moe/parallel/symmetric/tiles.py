"""Tiles and rounds, as pure functions of what all ranks agree on.

In a round, block b of every rank takes the same run of its own tokens. A slot then holds a word from each
rank, a notice from each rank of the rows that its tokens become here, and then either
its own tokens, which owners fetch, or the sums that owners have written for them.
"""

import functools
from dataclasses import dataclass

import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.symmetric.plans import WARPS
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import BLOCK, ceil_div, next_power_of_two, round_up
from narrowgauge.runtime.launch import constants

ROW_BITS = 28
_MOST_SLOTS_IN_A_ROUND = 512
# What a block stages between barriers.
_SPREAD_ROUND_BYTES, _COLLECT_ROUND_BYTES = 2**16, 7 * 2**15
# The 16-byte loads that a thread has in flight. Each element of a row that is not aligned is one of its own.
_SPREAD_LOADS, _COLLECT_LOADS, _UNALIGNED_LOADS = 4, 16, 8
_MOST_ROWS_AT_ONCE = 4


@dataclass(frozen=True)
class Round:
    slots: int  # of a token
    tokens: int

    @property
    def slot_lanes(self) -> int:
        return next_power_of_two(self.slots)

    @property
    def notice_words(self) -> int:
        """int32s: each token's count of rows, then its first row, its second, and so on."""
        return self.tokens * (self.slots + 1)

    @property
    def header_bytes(self) -> int:
        return round_up(layout.MAX_RANKS * (8 + 4 * self.notice_words), 128)

    def longest_span(self, width: int, column_bytes: float) -> int:
        """The most columns of one launch. Only a round of one token can be too wide for a slot."""
        fitting = int((layout.SLOT_BYTES - self.header_bytes) / column_bytes) // BLOCK * BLOCK
        return fitting if self.tokens == 1 else max(width, 1)


@dataclass(frozen=True)
class Spreading(Round):
    """A tile has `lines` lines of each of the round's tokens."""

    lines: int
    line: int  # elements; they share a scale, if there is one
    vector: int  # neighbouring elements in a thread
    wire: str | None
    rule: str | None  # of `cast_fp8`, for codes that stay codes
    native: bool


@dataclass(frozen=True)
class Summing:
    """A tile is one load for each thread, so that a thread serves one token and keeps to its addresses.

    A step loads `strips` tiles side by side, from each of `terms` rows that are added up.
    """

    height: int
    line: int
    strips: int
    terms: int

    @property
    def each_strip(self) -> tl.tuple:
        return constants(self.strips)

    @property
    def each_term(self) -> tl.tuple:
        return constants(self.terms)


@functools.cache
def for_spreading(
    slots: int, width: int, item_bytes: int, wire: str | None, rule: str | None, native: bool
) -> tuple[Spreading, int]:
    """With the most columns of one launch. `item_bytes` are those of a received element."""
    block = BLOCK if rule else WIRES[wire].length if wire else 0
    staged_bytes = 1 if block else item_bytes
    tile = 32 * WARPS * (_UNALIGNED_LOADS if width % 16 else _SPREAD_LOADS * 16 // max(item_bytes, 2))
    tokens = min(_count_tokens(slots, width * staged_bytes, _SPREAD_ROUND_BYTES), tile // (block or 1))
    columns = max(min(next_power_of_two(width), tile // tokens), block)
    line = block or columns
    method = Spreading(slots, tokens, columns // line, line, min(16 // item_bytes, line), wire, rule, native)
    return method, method.longest_span(width, staged_bytes + (1 / 32 if block else 0))


@functools.cache
def for_collecting(
    slots: int, width: int, item_bytes: int, parts: int, ranks: int
) -> tuple[tuple[Round, Summing, Summing], int]:
    """The round, how owners add up rows, and how homes add up those sums; and the columns of one launch."""
    method = Round(slots, _count_tokens(slots, ranks * width * item_bytes, _COLLECT_ROUND_BYTES))
    vector, loads = (1, _UNALIGNED_LOADS) if width % 16 else (16 // item_bytes, _COLLECT_LOADS)

    def summing(sums: int, terms: int, loads: int) -> Summing:
        tile, columns = 32 * WARPS * vector, next_power_of_two(width)
        height = min(next_power_of_two(sums), tile // min(columns, 32 * vector))
        line = min(columns, tile // height)
        return Summing(height, line, max(min(loads // terms, 4, ceil_div(width, line)), 1), terms)

    rows = summing(ranks * method.tokens, min(slots, _MOST_ROWS_AT_ONCE), loads // parts)
    owners = summing(method.tokens, ranks, loads)
    return (method, rows, owners), method.longest_span(width, ranks * item_bytes)


def _count_tokens(slots: int, token_bytes: int, round_bytes: int) -> int:
    fitting = min(round_bytes // max(token_bytes, 1), _MOST_SLOTS_IN_A_ROUND // slots)
    tokens = 1 << max(fitting, 1).bit_length() - 1
    is_too_full = Round(slots, tokens).header_bytes + tokens * token_bytes > layout.SLOT_BYTES
    return max(tokens // 2, 1) if is_too_full else tokens
