"""Counting the bytes that cross between ranks."""

import contextlib
from unittest import mock

import numpy as np
import torch.distributed as dist

from narrowgauge.comm import distributed
from narrowgauge.comm.control import member_of
from narrowgauge.core.backend import choose_backend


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
