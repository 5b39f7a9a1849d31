"""An all-reduce on peer pointers, written as ParallelKernelBench's Triton solutions are."""

import os

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl
from utils.triton_utils import blockwise_barrier, sync_threads

assert not dist.is_initialized()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else "cpu"
_buffers = {}


@triton.jit
def add_up(buffers, pads, out, count, RANK: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr):
    blockwise_barrier(pads, None, RANK, RANKS, sem="relaxed")
    sync_threads()
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index, total = start + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
        for rank in tl.static_range(RANKS):
            theirs = tl.load(buffers.to(tl.pointer_type(tl.uint64)) + rank).to(tl.pointer_type(tl.bfloat16))
            total += tl.load(theirs + index, index < count, other=0).to(tl.float32)
        tl.store(out + index, total.to(tl.bfloat16), index < count)
    sync_threads()
    blockwise_barrier(pads, tl.program_id(0), RANK, RANKS, sem="acq_rel")


def solution(tensor):
    if tensor.shape not in _buffers:
        buffer = symm_mem.empty(tensor.shape, dtype=tensor.dtype, device=DEVICE)
        _buffers[tensor.shape] = buffer, symm_mem.rendezvous(buffer, dist.group.WORLD)
    (buffer, handle), out = _buffers[tensor.shape], torch.empty_like(tensor)
    buffer.copy_(tensor)
    pointers = handle.buffer_ptrs_dev, handle.signal_pad_ptrs_dev
    add_up[(2,)](*pointers, out, tensor.numel(), handle.rank, handle.world_size, 256)
    return out
