"""FP8 with one scale for a whole tensor, which follows a history of its largest magnitudes."""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw

# With one of these as the largest magnitude's digits, no bfloat16 value lies near a tie between normal codes.
_PRIMES = (131, 137, 139, 149, 151, 157, 163, 167, 173, 179, 181, 191, 193, 197, 199, 211, 223)


def cast(x: Tensor, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The e4m3 codes, their float32 scale of shape (1,), and the new history."""
    history = torch.cat([history[1:], x.abs().amax().to(history.dtype)[None]])
    amax = history.amax(0, keepdim=True).float().clamp(min=1e-12)
    # On a GPU, torch divides by a plain number by way of its inverse, which may round differently.
    scale = amax / torch.full_like(amax, 448)
    return (x.float() / scale).to(torch.float8_e4m3fn), scale, history


def pack(codes: Tensor, scale: Tensor) -> Tensor:
    """(messages, P) codes to (messages, P + 4) bytes, each ending in the scale."""
    return torch.cat([codes.view(torch.uint8), scale.view(torch.uint8).expand(len(codes), 4)], 1)


def unpack(packed: Tensor) -> Tensor:
    """(messages, P), in float32."""
    scales = packed[:, -4:].flatten().clone().view(torch.float32)
    return packed[:, :-4].view(torch.float8_e4m3fn).float() * scales[:, None]


def draw_tensor_and_history(draw: Draw, count: int) -> tuple[Tensor, Tensor]:
    """The history sets the scale on odd ranks, and the tensor on even ones. The oldest entry is largest."""
    order = torch.randperm(len(_PRIMES), generator=draw.generator(), device=draw.device)
    peaks = torch.tensor(_PRIMES, dtype=torch.bfloat16, device=draw.device)[order] / 32
    x = draw.normal(count, scale=0.5).clamp_(-4, 4)
    x[draw.integers(count, 1)] = -peaks[0]
    history = peaks[1:] * (2 if draw.rank % 2 else 0.5)
    history[0] *= 4
    return x, history
