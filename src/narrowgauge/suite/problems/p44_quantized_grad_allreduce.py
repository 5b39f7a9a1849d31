"""An all-reduce that averages gradients, with only int8 codes and their scales on the link.

Each of W ranks holds `flat_grad`, float32, of any shape. Flatten it, and pad it with zeros to whole blocks of
`block_size`. In float32, a block x has the scale `s = max(max|x|, 1e-8) / 127` and the codes
`q = round(x / s)`, ties to even; write Q(x) for `q * s`. Every rank returns `Q(sum over ranks of Q(x) / W)`,
without the padding, in the input's shape and dtype.

That is two phases, and each rounds: a block's codes go to one rank, which averages them in float32 and
quantizes again; then those codes are gathered. A rank's own part is rounded like the others, and it does not
matter which rank takes which block. On average, a rank may send the others 1.3 times what that takes: in each
phase, (W - 1) / W of the codes and scales.

The result is judged against this formula, to 0.15% of its norm. That admits the odd value that falls on the
other side of a tie, but not the exact mean, nor one that is rounded only once.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import stacked, swapped


def pack(blocks: Tensor) -> Tensor:
    """(blocks, block_size) floats to (blocks, block_size + 4) bytes: the codes, then the scale."""
    amax = blocks.abs().amax(1, keepdim=True).clamp(min=1e-8)
    scales = amax / torch.full_like(amax, 127)
    return torch.cat([(blocks / scales).round().to(torch.int8), scales.view(torch.int8)], 1)


def unpack(packed: Tensor) -> Tensor:
    scales = packed[..., -4:].flatten().clone().view(torch.float32)
    return packed[..., :-4] * scales.view(*packed.shape[:-1], 1)


def as_blocks(x: Tensor, block_size: int) -> Tensor:
    """Equally many for each rank."""
    padding = -x.numel() % (block_size * dist.get_world_size())
    return torch.nn.functional.pad(x.flatten().float(), (0, padding)).view(-1, block_size)


def shaped_like(blocks: Tensor, x: Tensor) -> Tensor:
    return blocks.flatten()[: x.numel()].view(x.shape).to(x.dtype)


def reference(flat_grad: Tensor, block_size: int) -> Tensor:
    sent = pack(as_blocks(flat_grad, block_size)).unflatten(0, (dist.get_world_size(), -1))
    mean = unpack(swapped(sent)).mean(0)
    return shaped_like(unpack(stacked(pack(mean))), flat_grad)


def _formula(flat_grad: Tensor, block_size: int) -> Tensor:
    total = unpack(pack(as_blocks(flat_grad, block_size))).double()
    dist.all_reduce(total)
    return shaped_like(unpack(pack((total / dist.get_world_size()).float())), flat_grad)


def _wire_bytes(ranks: int, flat_grad: Tensor, block_size: int) -> int:
    share = -(-flat_grad.numel() // (block_size * ranks)) * (block_size + 4)
    return int(1.3 * 2 * (ranks - 1) * share)


RULES = Rules(truth=_formula, tolerances={0: 1.5e-3}, wire_bytes=_wire_bytes)


def inputs(draw: Draw) -> tuple[Tensor, int]:
    x = draw.normal(draw.pick(tiny=12100, realistic=2**24), dtype=torch.float32)
    if draw.size == "tiny":
        # A block of zeros on every rank, so that both phases meet one.
        x[256:384] = 0
    return x, 128
