"""The shapes, their inputs, and the float64 results that every contender is held to."""

import itertools
from typing import NamedTuple

import torch

from narrowgauge.bench.groups import ragged_ends
from narrowgauge.core.errors import UserError
from narrowgauge.core.formats import BLOCK

FP8_TOLERANCE, BF16_TOLERANCE = 0.045, 0.005
_CHECKED_ROWS = 16384


class Shape(NamedTuple):
    M: int
    N: int
    K: int
    G: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        try:
            shape = cls(*map(int, text.split(",")))
        except (TypeError, ValueError):
            raise UserError(f"a shape is four whole numbers, M,N,K,G; got {text!r}") from None
        if min(shape) < 1 or any(size % BLOCK for size in shape[:3]):
            raise UserError(
                f"G must be positive, and the peers need M, N and K to be multiples of 128; got {text!r}"
            )
        return shape


SHAPES = [
    Shape(rows, outputs, inputs, groups)
    for rows in (16384, 128000)
    for outputs, inputs in ((8192, 5120), (1536, 5120), (2048, 7168))
    for groups in (1, 2, 4, 8)
]


class Case(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor  # (G, K, N), stored as (G, N, K)
    grad: torch.Tensor
    ends: list[int]

    @classmethod
    def draw(cls, shape: Shape, device: torch.device) -> "Case":
        """Gaussian data, in ragged groups."""
        generator = torch.Generator(device).manual_seed(0)
        x, w, grad = (
            torch.randn(size, generator=generator, dtype=torch.bfloat16, device=device)
            for size in ((shape.M, shape.K), (shape.G, shape.N, shape.K), (shape.M, shape.N))
        )
        ends = ragged_ends(shape.M, shape.G, seed=shape.M + shape.G)
        return cls(x.requires_grad_(), w.mT.requires_grad_(), grad, ends)

    def aligned(self, multiple: int) -> "Case":
        """The same work, with group ends moved to where a peer needs them."""
        return self._replace(ends=[round(end / multiple) * multiple for end in self.ends])

    def offs(self) -> torch.Tensor:
        return torch.tensor(self.ends, dtype=torch.int32, device=self.x.device)

    def rows(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.ends])))

    @torch.no_grad()
    def error(self, output: str, result: torch.Tensor) -> float:
        """The norm of the error over the norm, against float64, for "out", "dx" or "dw"."""
        wrong = total = result.new_zeros((), dtype=torch.float64)
        for group, rows in enumerate(self.rows()):
            x, grad = self.x[rows].split(_CHECKED_ROWS), self.grad[rows].split(_CHECKED_ROWS)
            if output == "dw":
                exact = sum(a.T.double() @ b.double() for a, b in zip(x, grad, strict=True))
                pairs = iter([(result[group], torch.as_tensor(exact))])
            else:
                left, right = (
                    (x, self.w[group].double()) if output == "out" else (grad, self.w[group].T.double())
                )
                pairs = zip(
                    result[rows].split(_CHECKED_ROWS), (a.double() @ right for a in left), strict=True
                )
            for got, want in pairs:
                wrong, total = wrong + (got - want).norm() ** 2, total + want.norm() ** 2
        return float((wrong / total).sqrt())
