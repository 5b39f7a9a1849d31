"""Counting the bytes that cross between ranks, and slowing them down."""

import contextlib
import functools
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.language.extra import cuda

from narrowgauge.comm import distributed
from narrowgauge.comm.control import member_of
from narrowgauge.core.backend import choose_backend
from narrowgauge.moe.parallel.symmetric.dispatcher import SymmetricDispatcher
from narrowgauge.runtime import plans


@contextlib.contextmanager
def counting_link_bytes(group, device):
    """What interpreted kernels load from or store to peers, or else what the back end is handed."""
    from triton.runtime.interpreter import InterpreterBuilder

    counts = []
    transport = member_of(group).kernels(device, choose_backend(device))
    views = [] if transport is None else transport.workspace.buffers()
    peers = [view for rank, view in enumerate(views) if rank != group.rank()]

    def counting(original, mask_position):
        def access(builder, pointers, *others):
            used = pointers.data[
                np.broadcast_to(others[mask_position].data, pointers.data.shape).astype(bool)
            ]
            remote = sum(
                ((used >= view.data_ptr()) & (used < view.data_ptr() + len(view))).sum() for view in peers
            )
            counts.append(int(remote) * pointers.get_element_ty().primitive_bitwidth // 8)
            return original(builder, pointers, *others)

        return access

    def handing(original, trips):
        def collective(*tensors, **keywords):
            counts.append(trips * max(tensor.nbytes for tensor in tensors[:2]))
            return original(*tensors, **keywords)

        return collective

    loads = {"create_masked_load": 0, "create_masked_store": 1}
    trips = {"all_reduce": 2, "all_to_all_single": 1}
    renamed = {
        name: handing(getattr(distributed, name), 1)
        for name in ("all_gather_single", "reduce_scatter_single")
    }
    with (
        mock.patch.multiple(
            InterpreterBuilder, **{n: counting(getattr(InterpreterBuilder, n), i) for n, i in loads.items()}
        ),
        mock.patch.multiple(dist, **{name: handing(getattr(dist, name), n) for name, n in trips.items()}),
        mock.patch.multiple(distributed, **renamed),
    ):
        yield counts


@contextlib.contextmanager
def slowing_exchanges(seconds_for, crossings=1):
    """Each exchange of expert parallelism lasts at least `seconds_for(bytes)`. Yields those times.

    On symmetric memory the wait runs beside the exchange's one kernel, and each token counts `crossings`
    times; None leaves that transport, and the launch plans, alone. Over torch.distributed it runs beside the
    collective, and a lone rank's messages to itself count. On a GPU the wait holds one SM.
    """
    times = []

    def slowed(owner, name, count_bytes):
        original = getattr(owner, name)

        def exchange(instance, *arguments):
            plans.refuse("its exchanges are slowed")
            times.append(seconds_for(count_bytes(instance, *arguments)))
            with _lasting(times[-1], tree_leaves(arguments)[0].device):
                original(instance, *arguments)

        return mock.patch.object(owner, name, exchange)

    def sent_bytes(transport, x, sent, *_):
        return x.nbytes - (x[: sent[transport.rank]].nbytes if transport.ranks > 1 else 0)

    sizes = {
        "dispatch": lambda _, tokens, out, wire: crossings * tokens.numel() * out.itemsize,
        "dispatch_fp8": lambda _, tokens, out, rule: crossings * len(tokens) * len(out.data) * (128 + 4),
        "combine": lambda _, terms, row_weights, out: crossings * out.numel() * terms[0].itemsize,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(slowed(distributed.Distributed, "swap_rows", sent_bytes))
        if crossings is not None:
            # A plan would not call them.
            plans.forget()
            stack.callback(plans.forget)
            for name, count_bytes in sizes.items():
                stack.enter_context(slowed(SymmetricDispatcher, name, count_bytes))
        yield times


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(nanoseconds: tl.int64):
    """By the clock, since a count of cycles would stretch at the card's power limit."""
    started = cuda.globaltimer()
    now = started
    while now - started < nanoseconds:
        now = cuda.globaltimer()


@contextlib.contextmanager
def _lasting(seconds, device):
    if device.type != "cuda":
        end = time.perf_counter() + seconds
        yield
        time.sleep(max(end - time.perf_counter(), 0))
        return
    current = torch.cuda.current_stream(device)
    link = _link_of(current)
    link.wait_stream(current)
    with torch.cuda.stream(link):
        spin[(1,)](int(seconds * 1e9), num_warps=1)
    yield
    current.wait_stream(link)


@functools.cache
def _link_of(stream):
    return torch.cuda.Stream(stream.device, priority=-1)
