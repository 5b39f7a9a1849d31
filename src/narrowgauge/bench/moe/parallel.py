"""Expert parallelism: dispatch and combine beside a copy, and the layer beside itself on one rank.

A shape's tokens and experts are those of all ranks together.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge import comm, moe
from narrowgauge.bench.comm import races
from narrowgauge.bench.comm.races import Race
from narrowgauge.bench.comm.racing import run_races
from narrowgauge.bench.comm.worlds import Work, World
from narrowgauge.bench.moe.cases import Shape
from narrowgauge.core.errors import UserError

FORMAT, VERSION = "narrowgauge.bench.moe.parallel", 1
_COPIED_ROWS = 8192


class Inputs(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    grad: Tensor

    @classmethod
    def draw(cls, shape: Shape, device: torch.device) -> "Inputs":
        """The same in every process."""
        H, I, E, k, T = shape  # noqa: E741
        options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        x, gate_up, down, grad = (
            torch.randn(size, dtype=torch.bfloat16, **options)
            for size in ((T, H), (E, 2 * I, H), (E, H, I), (T, H))
        )
        scores, ids = torch.randn(T, E, **options).topk(k)
        return cls(x, ids, scores.softmax(1), gate_up.mul_(H**-0.5), down.mul_(I**-0.5), grad)

    def of(self, rank: int, ranks: int) -> "Inputs":
        return Inputs(*(tensor.chunk(ranks)[rank] for tensor in self))

    def step(self, **options: Any) -> Tensor:
        """Forward, and all of backward. Returns x's gradient."""
        leaves = [t.detach().requires_grad_() for t in (self.x, self.weights, self.gate_up, self.down)]
        out = moe.experts(leaves[0], self.ids, *leaves[1:], **options)
        return torch.autograd.grad(out, leaves, self.grad)[0]


def run(world: World, shapes: list[Shape], *, rounds: int, json: Path | None, plot: Path | None) -> None:
    for shape in shapes:
        if shape.E % world.size or shape.T % world.size:
            raise UserError(f"the {world.size} ranks must divide E and T; got the shape {shape.name}")
    all_races = itertools.chain([races.copy(world, _COPIED_ROWS)], *(_races(world, each) for each in shapes))
    sizes: dict[str, object] = {"shapes": [shape._asdict() for shape in shapes]}
    run_races(
        world,
        all_races,
        (FORMAT, VERSION),
        sizes,
        ("this shape", "choose less with --shape"),
        rounds,
        json,
        plot,
    )


def _races(world: World, shape: Shape) -> Iterator[Race]:
    whole, local = Inputs.draw(shape, world.device), shape.E // world.size
    loads = torch.bincount(whole.ids.flatten() // local, minlength=world.size).tolist()
    yield from _exchanges(world, shape, whole, loads)
    for recipe in ("fp8", "bf16"):
        yield _layer(world, shape, whole, recipe, capacity=max(loads) * 5 // 4)


def _exchanges(world: World, shape: Shape, whole: Inputs, loads: list[int]) -> Iterator[Race]:
    """Only the rows in use count as bytes moved. Dispatch includes its plan and the routing weights."""
    local, capacity = shape.E // world.size, max(loads)
    token_bytes = whole.x.nbytes // world.size * len(world.groups)
    row_bytes = sum(loads[group.rank()] for group in world.groups) * whole.x[0].nbytes
    sorted_tokens = whole.ids.flatten().argsort(stable=True) // shape.k

    def dispatch(group: Any, wire: str | None) -> moe.Dispatched:
        own = whole.of(group.rank(), world.size)
        return moe.dispatch(*own[:3], local * world.size, group=group, wire=wire, capacity=capacity)

    def rows_of(rank: int) -> Tensor:
        rows = whole.x[sorted_tokens.split(loads)[rank]]
        return torch.nn.functional.pad(rows, (0, 0, 0, capacity - len(rows)))

    def arrive(group: Any, wire: str | None) -> Tensor:
        return dispatch(group, wire).rows

    works: dict[str, Work] = {
        wire or "bf16": functools.partial(arrive, wire=wire) for wire in (None, "fp8", "mxfp8")
    }
    yield Race(
        f"{shape.name}: dispatch",
        works,
        rows_of,
        input_bytes=token_bytes,
        output_bytes=row_bytes,
        repeats=4,
    )

    sent: dict[int, moe.Dispatched] = {}

    def remember(group: Any) -> Tensor:
        sent[group.rank()] = dispatch(group, None)
        return sent[group.rank()].rows

    world.run(remember)
    # A token's weights add up to 1.
    yield Race(
        f"{shape.name}: combine",
        {"bf16": lambda group: moe.combine(sent[group.rank()].rows, sent[group.rank()])},
        lambda rank: whole.of(rank, world.size).x,
        input_bytes=row_bytes,
    )


def _layer(world: World, shape: Shape, whole: Inputs, recipe: str, capacity: int) -> Race:
    for group in world.groups:
        comm.configure(group, max_tokens=shape.T // world.size)

    def on_one_rank(group: Any) -> Tensor:
        return whole.step(recipe=recipe) if group.rank() == 0 else whole.x[0].clone()

    def across_ranks(group: Any, capacity: int | None) -> Tensor:
        return whole.of(group.rank(), world.size).step(recipe=recipe, group=group, capacity=capacity)

    works: dict[str, Work] = {
        "one rank": on_one_rank,
        f"{recipe}, 25% spare capacity": functools.partial(across_ranks, capacity=capacity),
        f"{recipe}, default capacity": functools.partial(across_ranks, capacity=None),
    }
    exact = whole.step(recipe=recipe).chunk(world.size)
    return Race(f"{shape.name}: {recipe} layer", works, exact.__getitem__, ("one rank",), repeats=2)
