"""A kernel that uses each of the Triton helpers."""

import triton
import triton.language as tl
from utils import triton_utils as helpers


@triton.jit
def meet(pads, words, RANK: tl.constexpr, RANKS: tl.constexpr):
    helpers.blockwise_barrier(pads, None, RANK, RANKS, "relaxed")
    helpers.sync_threads()
    helpers.blockwise_barrier(pads, 3, RANK, RANKS, sem="acq_rel")
    if helpers.get_flat_tid() < 2:
        helpers.send_signal(words + tl.arange(0, 2), "acq_rel")
        helpers.wait_signal(words + helpers.get_ntid()[0] + helpers.get_flat_bid(), "acq_rel")
