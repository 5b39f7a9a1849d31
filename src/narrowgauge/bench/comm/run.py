"""A whole benchmark of the collectives."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.bench.comm import races
from narrowgauge.bench.comm.racing import run_races
from narrowgauge.bench.comm.worlds import World
from narrowgauge.core.formats import round_up

FORMAT, VERSION = "narrowgauge.bench.comm", 1


def run(
    world: World, *, mebibytes: int, side: int, rounds: int, json: Path | None, plot: Path | None
) -> None:
    rows, side = round_up(mebibytes * 2**19 // races.WIDTH, world.size), round_up(side, 32 * world.size)

    def all_races() -> Iterator[races.Race]:
        yield from (races.copy(world, rows), races.latency(world))
        yield from itertools.chain(races.collectives(world, rows), races.fused_gemms(world, side))

    too_large = (f"{mebibytes} MiB a rank", "choose less with --mib")
    run_races(
        world, all_races(), (FORMAT, VERSION), {"rows": rows, "side": side}, too_large, rounds, json, plot
    )
