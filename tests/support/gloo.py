"""What gloo lacks, and other libraries ask of it."""

import torch
import torch.distributed as dist


def all_to_all(outputs, inputs, group=None):
    """gloo's own takes only tensors of one size."""
    sizes, arrived = [len(each) for each in outputs], torch.cat(outputs)
    dist.all_to_all_single(arrived, torch.cat(inputs), sizes, [len(each) for each in inputs], group=group)
    for output, part in zip(outputs, arrived.split(sizes), strict=True):
        output.copy_(part)
