"""What a problem's file is handed, and what it may say about how it is judged.

The file is named `NUMBER_name.py`, with an optional `p` in front. Its docstring is the statement. It defines:

- `reference(*arguments)`, in plain PyTorch and torch.distributed. The judge also calls it with every
  floating-point argument of 16 bits or more in float64, and that result is the truth.
- `inputs(draw)`, which returns one rank's arguments. Shapes and all but tensors' values must not depend on
  the seed.
- `RULES`, unless the defaults hold.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Outputs are counted as in the returned tuple. A single result is output 0."""

    # Computes the truth from the arguments as they are, where float64 would round differently.
    truth: Callable[..., Any] | None = None
    # From the arguments, what some outputs would be if nothing were learnt. Only the difference is judged.
    before: Callable[..., Mapping[int, Any]] | None = None
    # For some outputs, the error that is allowed as a share of the truth's norm, in place of the usual one.
    tolerances: Mapping[int, float] = field(default_factory=dict)
    # Outputs that may be an argument itself, as where a rank is to return its input.
    passed_through: tuple[int, ...] = ()
    # From the number of ranks and the arguments, the most bytes that may reach other ranks in a call, as a
    # mean over the ranks that send them.
    wire_bytes: Callable[..., int] | None = None
    # Why so many ranks cannot run the problem, or None if they can.
    refuse_ranks: Callable[[int], str | None] | None = None


class Draw:
    """One rank's source of random inputs."""

    def __init__(self, rank: int, ranks: int, size: str, device: torch.device, seed: int) -> None:
        self.rank, self.ranks, self.size, self.device = rank, ranks, size, device
        self._own, self._shared = (
            torch.Generator(device).manual_seed(hash((seed, stream)) % 2**63) for stream in (rank + 1, 0)
        )

    def pick(self, *, tiny: Size, realistic: Size) -> Size:
        return tiny if self.size == "tiny" else realistic

    def generator(self, *, shared: bool = False) -> torch.Generator:
        """The shared one gives every rank the same values, if they all draw the same shapes from it."""
        return self._shared if shared else self._own

    def normal(
        self, *shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16, shared: bool = False
    ) -> Tensor:
        """Unless it is shared, each rank's has a scale of its own, so that none can stand in for another."""
        values = torch.randn(shape, generator=self.generator(shared=shared), device=self.device)
        return values.mul_(scale * (1 if shared else 1 + self.rank / self.ranks)).to(dtype)

    def integers(self, end: int, *shape: int, shared: bool = False) -> Tensor:
        return torch.randint(end, shape, generator=self.generator(shared=shared), device=self.device)
