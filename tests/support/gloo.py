"""What gloo lacks, for other libraries and for ranks that outnumber the cores."""

import os

import torch
import torch.distributed as dist


def all_to_all(outputs, inputs, group=None):
    """gloo's own takes only tensors of one size."""
    sizes, arrived = [len(each) for each in outputs], torch.cat(outputs)
    dist.all_to_all_single(arrived, torch.cat(inputs), sizes, [len(each) for each in inputs], group=group)
    for output, part in zip(outputs, arrived.split(sizes), strict=True):
        output.copy_(part)


def share_one_device():
    """Call after forking. Each group's own device has a thread that polls, and tests leave many groups."""
    gloo, initialize = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__
    device = gloo.create_default_device()

    def on_shared_device(backend, store, rank, size, timeout, enable_reconfigure=False):
        assert not enable_reconfigure
        if "GLOO_SOCKET_IFNAME" in os.environ:
            # The test has chosen another interface than the shared device's.
            initialize(backend, store, rank, size, timeout=timeout)
            return
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        initialize(backend, store, rank, size, options)

    gloo.__init__ = on_shared_device
