"""Exchanging a sharded sequence for sharded heads, and back."""

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge.core.formats import round_up
from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._link import Link

# Nothing is computed, so nothing may round. A lone rank has nothing to move.
MOVES = Rules(tolerances={0: 0.0}, passed_through=(0,))


def trim(link: Link, x: Tensor, dim: int, length: int | None) -> Tensor:
    return x.narrow(dim, 0, length) if length and length % link.size else x


def scatter_sequence(link: Link, x: Tensor, seq_dim: int, head_dim: int) -> Tensor:
    if missing := -x.shape[seq_dim] % link.size:
        x = functional.pad(x, (0, 0) * (x.dim() - 1 - seq_dim % x.dim()) + (0, missing))
    return link.swap(x, seq_dim, head_dim)


def scatter_packed(link: Link, qkv: Tensor, seq_dim: int, length: int | None, flatten: bool) -> Tensor:
    # Counted from the end, it would name another dimension once the last is split.
    seq_dim %= qkv.dim()
    out = trim(link, link.swap(qkv.unflatten(-1, (3, -1)), -1, seq_dim), seq_dim, length)
    return out.flatten(-2) if flatten else out


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    """Of (B, S, heads, D), where consecutive query heads may share a head of keys and values."""
    if q.dtype == torch.float64 and q.shape[2] > 1:
        # No fused kernel takes it, and all heads' scores at once would not fit.
        heads = [(head, head * k.shape[2] // q.shape[2]) for head in range(q.shape[2])]
        return torch.cat([attend(q[:, :, [a]], k[:, :, [b]], v[:, :, [b]], causal) for a, b in heads], 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.transpose(1, 2)


def draw_sizes(draw: Draw) -> tuple[int, int, int, int]:
    """The batch, a rank's tokens, the heads and their width."""
    batch, tokens, heads, width = draw.pick(tiny=(2, 7, 2 * draw.ranks, 24), realistic=(1, 4096, 32, 128))
    return batch, tokens, round_up(heads, draw.ranks), width
