"""What can go wrong between ranks, in the same words on every transport."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.comm.calls import Operation, describe
from narrowgauge.comm.layout import MAX_RANKS

# A kernel reports one word: 3 bits of kind, 4 of a rank, and 56 of detail. The largest report stays.
KIND_SHIFT, RANK_SHIFT = 60, 56
STARVED, TIMEOUT, OVERLAP, OVERFLOW, BAD_SPLITS, MISMATCH, TARGETS = range(1, 8)
# The detail of TARGETS is a rank above a token, since torch.distributed's groups outgrow 4 bits.
TOKEN_BITS = 40


class CommError(RuntimeError):
    """A rank is missing, or disagrees with the others, or was sent more than it can hold."""


def missing(ranks: Sequence[int], timeout: float) -> CommError:
    return CommError(
        f"{_name(ranks)} of the group did not arrive within {timeout:g} s, having skipped a call, died or "
        "fallen behind; ng.comm.configure(timeout=...) allows longer"
    )


def broken(absent: Sequence[int], error: Exception) -> CommError:
    """For a failure before the deadline."""
    if not absent:
        return CommError(f"every rank of the group is there, but torch.distributed failed: {error}")
    return CommError(
        f"{_name(absent)} of the group did not arrive, having died or fallen behind, when torch.distributed "
        f"failed: {error}"
    )


def mismatch(rank: int, call: Operation, other_rank: int, other_call: Operation) -> CommError:
    if call != other_call:
        return CommError(f"rank {rank} called {call.name}, but rank {other_rank} called {other_call.name}")
    return CommError(
        f"ranks {min(rank, other_rank)} and {max(rank, other_rank)} both called {call.name}, but with "
        f"different {call.agreed} or max_sms"
    )


def overflow(rank: int, rows: int) -> CommError:
    return CommError(
        f"rank {rank} was sent {rows} rows, which is more than its capacity; where that has a default, it "
        "follows ng.comm.configure(max_tokens=...), and with chunks=n each chunk has 1 / n of it"
    )


def bad_splits(rank: int) -> CommError:
    return CommError(f"rank {rank}'s splits are negative, or add up to more rows than it has")


def from_word(word: int, timeout: float) -> CommError:
    kind, rank, detail = word >> KIND_SHIFT, word >> RANK_SHIFT & 15, word % 2**RANK_SHIFT
    if kind == TIMEOUT:
        # The detail has a bit for each late rank.
        return missing([peer for peer in range(MAX_RANKS) if detail >> peer & 1], timeout)
    if kind == MISMATCH:
        # The detail is 10 bits of the reporter's label, 10 of another rank's, and 4 of that rank.
        return mismatch(detail & 15, describe(detail >> 4 & 1023), rank, describe(detail >> 14))
    if kind == TARGETS:
        return CommError(
            "a vocabulary-parallel loss needs the same targets on all ranks of its group, but ranks 0 and "
            f"{detail >> TOKEN_BITS} differ at token {detail % 2**TOKEN_BITS}; data-parallel ranks with "
            "whole rows of logits must each pass a group of one rank"
        )
    if kind == STARVED:
        return CommError(f"rank {rank}'s GPU could not run all blocks of a kernel at once; lower max_sms")
    if kind == OVERLAP:
        return CommError(
            f"rank {rank} ran two of the group's kernels at once, or one never closed its channel"
        )
    return overflow(rank, detail) if kind == OVERFLOW else bad_splits(rank)


class _Copy(NamedTuple):
    word: Tensor  # pinned
    done: torch.cuda.Event


class Pending:
    """Fault words on their way from the GPU, for a group with no symmetric workspace to report them in."""

    def __init__(self) -> None:
        self._copies: collections.deque[_Copy] = collections.deque()

    def add(self, word: Tensor) -> None:
        """On a CPU this raises the word's fault, if any. On a GPU it raises those of earlier words."""
        if not word.is_cuda:
            self._raise_if_set(word)
        # A graph's replay runs no host code that could raise.
        elif not torch.cuda.is_current_stream_capturing():
            self.check(wait=False)
            copy = word.to("cpu", non_blocking=True)
            self._copies.append(_Copy(copy, torch.cuda.current_stream(word.device).record_event()))

    def check(self, *, wait: bool = True) -> None:
        while self._copies and (wait or self._copies[0].done.query()):
            word, done = self._copies.popleft()
            if wait:
                done.synchronize()
            self._raise_if_set(word)

    def clear(self) -> None:
        self._copies.clear()

    def _raise_if_set(self, word: Tensor) -> None:
        if value := int(word):
            self.clear()
            raise from_word(value, timeout=0)


def _name(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
