"""Attention over a sequence whose keys and values travel round a ring. Tensors are (B, S, heads, D)."""

import torch
from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link, wide


class Ring:
    """The ranks of the link hold consecutive pieces of the sequence."""

    def __init__(self, link: Link, scale: float | None, causal: bool) -> None:
        self.link, self.scale, self.causal = link, scale, causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and each row's log-sum-exp as (B, heads, S)."""
        out, lse = self.attend(q, k, v, self.causal)
        for step in range(1, self.link.size):
            k, v = self.link.shift(torch.stack([k, v]))
            if self._is_visible(step):
                block, block_lse = self.attend(q, k, v, False)
                share = (block_lse - lse).sigmoid().transpose(1, 2)[..., None]
                out, lse = wide(out).lerp(wide(block), share), torch.logaddexp(lse, block_lse)
        return out.to(q.dtype), lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> list[Tensor]:
        dq, dk, dv = self.differentiate(dout, q, k, v, out, lse, self.causal)
        if self.link.size > 1:
            # The sums follow their keys and values, and one more hop returns them to their source rank.
            dq, sums = wide(dq), self.link.shift(wide(torch.stack([dk, dv])))
            for step in range(1, self.link.size):
                k, v = self.link.shift(torch.stack([k, v]))
                if self._is_visible(step):
                    terms = self.differentiate(dout, q, k, v, out, lse, False)
                    for total, term in zip((dq, *sums), terms, strict=True):
                        total += term
                sums = self.link.shift(sums)
            dk, dv = sums
        return [each.to(q.dtype) for each in (dq, dk, dv)]

    def layer(self, x: Tensor, w_qkv: Tensor, w_o: Tensor, heads: int) -> Tensor:
        return self.forward(*(x @ w_qkv.T).unflatten(2, (3, heads, -1)).unbind(2))[0].flatten(2) @ w_o.T

    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_masked: bool) -> tuple[Tensor, Tensor]:
        """To one block."""
        scores = self._scores(q, k, is_masked)
        lse = scores.logsumexp(3)
        return torch.einsum("bhij,bjhd->bihd", scores.sub_(lse[..., None]).exp_(), wide(v)), lse

    def differentiate(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_masked: bool
    ) -> list[Tensor]:
        """One block's terms."""
        dout, q, k, v, out = map(wide, (dout, q, k, v, out))
        p = self._scores(q, k, is_masked).sub_(lse[..., None]).exp_()
        ds = torch.einsum("bihd,bjhd->bhij", dout, v).sub_((dout * out).sum(3).transpose(1, 2)[..., None])
        ds.mul_(p).mul_(self.scale_of(q))
        return [
            torch.einsum("bhij,bjhd->bihd", ds, k),
            torch.einsum("bhij,bihd->bjhd", ds, q),
            torch.einsum("bhij,bihd->bjhd", p, dout),
        ]

    def scale_of(self, q: Tensor) -> float:
        return q.shape[3] ** -0.5 if self.scale is None else self.scale

    def _scores(self, q: Tensor, k: Tensor, is_masked: bool) -> Tensor:
        scores = torch.einsum("bihd,bjhd->bhij", wide(q) * self.scale_of(q), wide(k))
        if is_masked:
            scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
        return scores

    def _is_visible(self, step: int) -> bool:
        """The block of the rank so many places before."""
        return not self.causal or step <= self.link.rank


def draw_sizes(draw: Draw) -> tuple[int, int, int, int]:
    """The batch, a rank's tokens, the heads and their width."""
    return draw.pick(tiny=(2, 9, 2, 24), realistic=(1, 4096, 32, 128))


def pairs(draw: Draw) -> int:
    """The size of a grid's other axis, beside the ring."""
    return 2 if draw.ranks % 2 == 0 else 1
