"""Tiles and rounds, as pure functions of what all ranks agree on.

In a round, block b of every rank takes the same run of its own tokens. A slot then holds a word from each
rank, a notice from each rank of the rows that its tokens become here, and the tokens or their sums.
"""

import functools
from dataclasses import dataclass

import triton.language as tl
from triton import next_power_of_2

from narrowgauge.comm import layout
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import BLOCK, round_up

ROW_BITS = 28
WARPS = 16
_MOST_SLOTS_IN_A_ROUND = 512
# What a block stages between barriers, and the elements that it handles at once.
_SPREAD_ROUND_BYTES, _SPREAD_TILE = 2**16, 2**14
_COLLECT_ROUND_BYTES, _COLLECT_TILE, _ROWS_IN_FLIGHT = 2**17, 2**14, 2
# Each element of a row that is not aligned is a load of its own.
_UNALIGNED_TILE = 2**12


@dataclass(frozen=True)
class Method:
    """All that a kernel is compiled for. A tile has `lines` lines of each of a round's tokens."""

    slots: int
    tokens: int
    lines: int
    line: int  # elements; they share a scale, if there is one
    vector: int  # neighbouring elements in a thread
    rows_in_flight: int
    wire: str | None
    rule: str | None  # of `cast_fp8`, for codes that stay codes
    native: bool

    @property
    def slot_lanes(self) -> int:
        return next_power_of_2(self.slots)

    @property
    def notice_words(self) -> int:
        """int32s: each token's count of rows, then its first row, its second, and so on."""
        return self.tokens * (self.slots + 1)

    @property
    def header_bytes(self) -> int:
        return round_up(layout.MAX_RANKS * (8 + 4 * self.notice_words), 128)

    @property
    def each_in_flight(self) -> tl.tuple:
        """What a comprehension in a kernel can run over."""
        return tl.tuple([*map(tl.constexpr, range(self.rows_in_flight))])


@functools.cache
def for_spreading(
    slots: int, width: int, item_bytes: int, wire: str | None, rule: str | None, native: bool
) -> tuple[Method, int]:
    """The method, and the most columns of one launch. `item_bytes` are those of a received element."""
    line = BLOCK if rule else WIRES[wire].length if wire else 0
    staged_bytes = 1 if line else item_bytes
    tile = _tile(_SPREAD_TILE, width, item_bytes)
    tokens = min(_count_tokens(slots, width * staged_bytes, _SPREAD_ROUND_BYTES), tile // (line or 1))
    columns = max(_count_columns(width, tokens, tile), line)
    line = line or columns
    vector = min(16 // item_bytes, line)
    method = Method(slots, tokens, columns // line, line, vector, 1, wire, rule, native)
    return method, _longest_span(method, width, staged_bytes + (1 / 32 if wire or rule else 0))


@functools.cache
def for_collecting(slots: int, width: int, item_bytes: int, parts: int, ranks: int) -> tuple[Method, int]:
    tokens = _count_tokens(slots, ranks * width * item_bytes, _COLLECT_ROUND_BYTES)
    columns = _count_columns(width, tokens, _tile(_COLLECT_TILE, width, item_bytes))
    in_flight = min(_ROWS_IN_FLIGHT // parts, slots)
    method = Method(slots, tokens, 1, columns, 1, in_flight, None, None, True)
    return method, _longest_span(method, width, ranks * item_bytes)


def _count_tokens(slots: int, token_bytes: int, round_bytes: int) -> int:
    fitting = min(round_bytes // max(token_bytes, 1), _MOST_SLOTS_IN_A_ROUND // slots)
    return 1 << max(fitting, 1).bit_length() - 1


def _tile(elements: int, width: int, item_bytes: int) -> int:
    return _UNALIGNED_TILE if width % 16 else elements // max(item_bytes // 2, 1)


def _count_columns(width: int, tokens: int, tile: int) -> int:
    return min(next_power_of_2(max(width, 1)), tile // tokens)


def _longest_span(method: Method, width: int, column_bytes: float) -> int:
    """Only a round of one token can be too wide for a slot."""
    fitting = int((layout.SLOT_BYTES - method.header_bytes) / column_bytes) // BLOCK * BLOCK
    return fitting if method.tokens == 1 else max(width, 1)
