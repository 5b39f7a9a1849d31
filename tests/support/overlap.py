"""What chunks hide on a slow link, and cost on a fast one. To print it: python -m support.overlap, in tests/.

On one GPU, symmetric memory runs as ranks that are streams, replayed from CUDA graphs, and torch.distributed
as one NCCL rank whose tokens each count as crossing once. Under torchrun, each rank has a GPU. A CPU has no
second stream, so it can hide nothing.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import statistics
import time
from typing import NamedTuple

# Before any import starts the driver, which reads it once.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.bench.comm import worlds
from narrowgauge.bench.moe.cases import Shape
from narrowgauge.bench.moe.parallel import Inputs
from narrowgauge.comm.control import member_of
from support.compare import assert_all_same
from support.links import slowing_exchanges


class Result(NamedTuple):
    """In microseconds, of forward and backward."""

    link: float
    one_chunk: float
    chunked: float
    slow_one_chunk: float
    slow_chunked: float

    @property
    def computing(self):
        return self.slow_one_chunk - self.link

    @property
    def hidden(self):
        return (self.slow_one_chunk - self.slow_chunked) / min(self.link, self.computing)

    @property
    def delay_hidden(self):
        """Of what the slow link adds to one chunk's step, which is less where kernels run during the wait."""
        return (self.slow_one_chunk - self.slow_chunked) / (self.slow_one_chunk - self.one_chunk)

    @property
    def cost(self):
        return self.chunked / self.one_chunk - 1


class OverTorchDistributed(worlds.Torchrun):
    def __init__(self, group, device):
        self.size, self.device, self.groups = group.size(), device, [group]
        member_of(group).symmetric[device] = None

    def run(self, work):
        return [work(self.groups[0])]


def count_crossings(ids, experts, ranks):
    """The other ranks that a token goes to, on average."""
    if ranks == 1:
        return 1.0
    rank = torch.arange(ranks, device=ids.device)
    is_sent = (ids[:, :, None] // (experts // ranks) == rank).any(1)
    return (is_sent & (rank.repeat_interleave(len(ids) // ranks)[:, None] != rank)).sum().item() / len(ids)


def measure(world, shape, recipe, chunks, bytes_per_second, rounds):
    whole, link_times = Inputs.draw(shape, world.device), {}
    crossings = (
        None if type(world) is OverTorchDistributed else count_crossings(whole.ids, shape.E, world.size)
    )
    # 25% spare, and more for a small shape's uneven loads.
    capacity = whole.ids.numel() // world.size * 5 // 4 + 128 * chunks

    def work(group, chunks, is_slow):
        ng.comm.configure(group, chunks=chunks)
        slow = slowing_exchanges(lambda size: size / bytes_per_second, crossings)
        with slow if is_slow else contextlib.nullcontext([]) as link_times[chunks, is_slow]:
            return whole.of(group.rank(), world.size).step(recipe=recipe, group=group, capacity=capacity)

    works = {
        (n, is_slow): functools.partial(work, chunks=n, is_slow=is_slow)
        for is_slow in (False, True)
        for n in (1, chunks)
    }
    first, *others = (world.run(each) for each in works.values())
    for results in others:
        assert_all_same(results, first)
    # Each stream and each graph has a pool of its own.
    gc.collect()
    torch.cuda.empty_cache()
    times = (worlds.alternate if world.device.type == "cuda" else _by_the_clock)(world, works, 2, rounds)
    return Result(1e6 * sum(link_times[1, True]), *times.values())


def _by_the_clock(world, works, repeats, rounds):
    times = {name: [] for name in works}
    for name in [*works] * rounds:
        started = time.perf_counter()
        world.prepare(works[name], repeats)()
        times[name].append(1e6 * (time.perf_counter() - started) / repeats)
    return {name: statistics.median(samples) for name, samples in times.items()}


def _worlds(ranks):
    if "LOCAL_WORLD_SIZE" in os.environ:
        world = worlds.Torchrun()
        yield "symmetric memory", world
        yield "torch.distributed", OverTorchDistributed(dist.new_group(), world.device)
    else:
        device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        if device.type == "cuda":
            yield "symmetric memory", worlds.OneGpu(ranks, device)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
        yield "torch.distributed", OverTorchDistributed(dist.group.WORLD, device)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", nargs="+", default=["fine", "wide"], help="H,I,E,k,T of all ranks together"
    )
    parser.add_argument("--recipe", nargs="+", default=["fp8", "bf16"])
    parser.add_argument("--chunks", nargs="+", type=int, default=[2, 4], choices=range(2, 17), metavar="N")
    parser.add_argument("--ranks", type=int, default=4, help="streams of one GPU")
    parser.add_argument("--link", type=float, default=45, help="GB/s")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for transport, world in _worlds(given.ranks):
        for text, recipe, chunks in itertools.product(given.shape, given.recipe, given.chunks):
            result = measure(world, Shape.parse(text), recipe, chunks, given.link * 1e9, given.rounds)
            if world.groups[0].rank() == 0:
                print(
                    f"{transport}, {world.size} ranks, {text}, {recipe}, {chunks} chunks: "
                    f"hides {result.hidden:.0%} of the shorter of {result.link:.0f} us on the link and "
                    f"{result.computing:.0f} us of computing, and {result.delay_hidden:.0%} of the delay; "
                    f"with no delay, costs {result.cost:+.1%} of {result.one_chunk:.0f} us",
                    flush=True,
                )


if __name__ == "__main__":
    main()
