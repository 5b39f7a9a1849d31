"""What a problem's file is handed, and what it may say about how it is judged.

The file is named `NUMBER_name.py`, with an optional `p` in front. Its docstring is the statement. It defines:

- `reference(*arguments)`, in plain PyTorch and torch.distributed. The judge also calls it with every
  floating-point argument of 16 bits or more in float64, and that result is the truth.
- `inputs(draw)`, which returns one rank's arguments. Shapes and all but tensors' values must not depend on
  the seed, unless the rules say so.
- `RULES`, unless the defaults hold.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from narrowgauge.core.formats import round_up
from narrowgauge.suite.grids import Grid, grid

Size = TypeVar("Size")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Outputs are counted as in the returned tuple. A single result is output 0."""

    # Computes the truth from the arguments as they are, where float64 would round differently.
    truth: Callable[..., Any] | None = None
    # From the arguments, what some outputs would be if nothing were learnt. Only the difference is judged.
    before: Callable[..., Mapping[int, Any]] | None = None
    # For some outputs, the error that is allowed as a share of the truth's norm, in place of the usual one.
    # One that is left in an argument is named as in "argument 0".
    tolerances: Mapping[int | str, float] = field(default_factory=dict)
    # Outputs that may be an argument itself, as where a rank is to return its input.
    passed_through: tuple[int, ...] = ()
    # Arguments in which results are left. They are judged like outputs, and need not stay unchanged.
    in_place: tuple[int, ...] = ()
    # Whether the arguments' shapes, and those that are not tensors, may differ from call to call.
    varies: bool = False
    # Whether no value may be copied to the host.
    stays_on_device: bool = False
    # From the number of ranks and the arguments, the most bytes that may reach other ranks in a call, as a
    # mean over the ranks that send them.
    wire_bytes: Callable[..., int] | None = None
    # Why so many ranks cannot run the problem, or None if they can.
    refuse_ranks: Callable[[int], str | None] | None = None


MOST_RANKS = 8
_ALIGNMENT = 16


def find_refusal(rules: Rules, ranks: int) -> str | None:
    if rules.refuse_ranks is None or not (reason := rules.refuse_ranks(ranks)):
        return None
    usable = [str(count) for count in range(1, MOST_RANKS + 1) if not rules.refuse_ranks(count)]
    asked = "1 rank" if ranks == 1 else f"{ranks} ranks"
    return f"the problem cannot run on {asked}: {reason}. It can on {', '.join(usable) or 'no number'}"


class Draw:
    """One rank's source of random inputs."""

    def __init__(
        self, rank: int, ranks: int, size: str, device: torch.device, seed: int, *, aligned: bool = False
    ) -> None:
        self.rank, self.ranks, self.size, self.device, self.aligned = rank, ranks, size, device, aligned
        self._own, self._shared = (
            torch.Generator(device).manual_seed(hash((seed, stream)) % 2**63) for stream in (rank + 1, 0)
        )

    def pick(self, *, tiny: Size, realistic: Size) -> Size:
        """If sizes are to be aligned, each tiny integer over 16 is rounded up to a multiple of that."""
        if self.size != "tiny":
            return realistic
        return _aligned(tiny) if self.aligned else tiny

    def grid(self, inner_size: int) -> Grid:
        """This rank's group of so many consecutive ranks, and that of the ranks with its place in those."""
        return grid(inner_size)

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


def _aligned(size: Any) -> Any:
    if type(size) in (tuple, list):
        return type(size)(map(_aligned, size))
    return round_up(size, _ALIGNMENT) if type(size) is int and size > _ALIGNMENT else size
