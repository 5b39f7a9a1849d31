"""Tiles, rounds and algorithms, as pure functions of what all ranks agree on."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from narrowgauge.comm import layout
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.formats import ceil_div, round_up
from narrowgauge.runtime.launch import constants

WARPS = 16
# What a block loads at once, from all ranks together. It is enough to keep the memory busy.
_BYTES_IN_FLIGHT = 2**16
# What a block stages between barriers. More would hide them better, but fall out of L2.
_ROUND_BYTES = 2**17
# For a symmetric input: what a block sums between the barriers of two shots, or else its tiles in a round.
_RESULT_BYTES, _TILES_IN_PLACE = 2**16, 8
# Up to here, the further barrier of two shots costs more than the further reads of one.
_ONE_SHOT_BYTES = 2**21


@dataclass(frozen=True)
class Method:
    """All that a kernel is compiled for."""

    ranks: int
    pieces: int  # that a rank offers: one for all, or one for each
    height: int
    width: int
    vector: int  # neighbouring elements in a thread
    cell_bytes: int
    op: str | None
    two_shots: bool
    wire: str | None
    native: bool

    @property
    def each_rank(self) -> tl.tuple:
        return constants(self.ranks)


class Plan(NamedTuple):
    programs: int
    tiles: int
    round_length: int


def takes_two_shots(ranks: int, size_bytes: int, wire: str | None) -> bool:
    return wire is not None or (ranks > 2 and ranks * size_bytes > _ONE_SHOT_BYTES)


@functools.cache
def choose_method(
    ranks: int,
    item_bytes: int,
    *,
    scatters: bool = False,
    op: str | None = None,
    two_shots: bool = False,
    wire: str | None = None,
    native: bool = True,
    is_aligned: bool = True,
    width: int = 128,
) -> Method:
    """Without alignment each element is a load of its own, so tiles are smaller."""
    width = width if wire is None else WIRES[wire].length
    elements = _BYTES_IN_FLIGHT // item_bytes if is_aligned else _BYTES_IN_FLIGHT // 8
    height = max((elements >> (max(ranks, 2) - 1).bit_length()) // width, 1)
    line_bytes = width * item_bytes if wire is None else WIRES[wire].block_bytes
    pieces, vector = ranks if scatters or two_shots else 1, min(16 // item_bytes, width)
    cell_bytes = round_up(height * line_bytes, 128)
    return Method(ranks, pieces, height, width, vector, cell_bytes, op, two_shots, wire, native)


def longest_round(method: Method, is_staged: bool = True) -> int:
    if not is_staged:
        return max(_RESULT_BYTES // method.cell_bytes, 1) if method.two_shots else _TILES_IN_PLACE
    budget = layout.SLOT_BYTES if method.two_shots and method.wire else _ROUND_BYTES
    return max(budget // (method.pieces * method.cell_bytes), 1)


def plan_rounds(method: Method, lines: int, blocks: int, is_staged: bool) -> Plan:
    """`lines` are a piece's, or with two shots the whole tensor's. Blocks get equally many rounds, nearly."""
    tiles = max(ceil_div(lines, method.height * (method.ranks if method.two_shots else 1)), 1)
    length = ceil_div(tiles, blocks * ceil_div(tiles, blocks * longest_round(method, is_staged)))
    return Plan(min(blocks, ceil_div(tiles, length)), tiles, length)
