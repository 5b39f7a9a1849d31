"""A rank's part of each weight, and initial values that do not depend on how the ranks share them."""

import itertools
import zlib

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def own_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """The elements that this rank holds, and their index in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return tensor, tuple(slice(0, size) for size in tensor.shape)
    (part,) = tensor.__create_chunk_list__()
    index = (slice(offset, offset + size) for offset, size in zip(part.offsets, part.sizes, strict=True))
    return tensor.to_local(), tuple(index)


@torch.no_grad()
def draw_weights(model: nn.Module, seed: int, std: float) -> None:
    """Normal matrices, and ones for the norms.

    Each matrix of a stack has its own seed, so a rank draws only those of which it holds a part.
    """
    for name, weight in model.named_parameters():
        own, index = own_part(weight)
        if weight.dim() == 1:
            own.fill_(1)
            continue
        generator = torch.Generator(own.device)
        # Of the one matrix (), or of the experts (4,), (5,) and so on.
        positions = itertools.product(*(range(run.start, run.stop) for run in index[:-2]))
        for position, matrix in zip(positions, own if weight.dim() == 3 else [own], strict=True):
            generator.manual_seed(zlib.crc32(f"{seed} {name} {position}".encode()))
            matrix.copy_(own.new_empty(weight.shape[-2:]).normal_(0, std, generator=generator)[index[-2:]])
