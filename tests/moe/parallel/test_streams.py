"""Ranks that really run at once: repeats, graphs, memory and races."""

import gc
import random

import pytest
import torch

import narrowgauge as ng
from support.layers import Layer
from support.repeats import assert_a_graph_replays_with_new_routing, assert_repeats_keep_their_bits

pytestmark = pytest.mark.gpu
each_mode = pytest.mark.parametrize(
    "options",
    [{"recipe": "fp8", "capacity": 12000}, {"recipe": "bf16", "capacity": 12000}, {"expert_capacity": 200}],
    ids=["fp8", "bf16", "static"],
)


@pytest.fixture
def streams(device):
    from narrowgauge.comm.streams import Streams

    return Streams(4, device)


@pytest.fixture
def layers(device):
    return Layer.draw(4096, 512, 256, 32, 8, device).split([1500, 0, 596, 2000])


@each_mode
def test_a_hundred_repeats_give_the_same_bits_without_waiting_for_the_gpu(streams, layers, options):
    def work(group):
        return layers[group.rank()].run(group=group, **options)

    assert_repeats_keep_their_bits(streams, work, 100)


@each_mode
def test_a_cuda_graph_replays_with_new_routing(streams, layers, options):
    assert_a_graph_replays_with_new_routing(streams, layers, options)


def test_memory_is_proportional_to_capacity(streams, layers, device):
    def peak(capacity):
        def work(group):
            layers[group.rank()].run(group=group, capacity=capacity)

        streams.warm_up(work)
        # Earlier tests' garbage, if it were freed on the way, would hide part of the peak.
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        streams.run(work)
        streams.check()
        return torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before

    small, middle, large = map(peak, (2**15, 2**16, 2**17))
    assert large - middle == pytest.approx(2 * (middle - small), rel=0.05)
    assert large < 4 * small


def test_five_hundred_exchanges_among_other_collectives_with_late_ranks(streams, device):
    chance, generator = random.Random(0), torch.Generator(device).manual_seed(0)
    pool = torch.randint(-3, 4, (4, 3000, 2048), generator=generator, device=device).bfloat16()
    ids = torch.randint(-1, 16, (3000, 4), generator=generator, device=device)
    ones, total = torch.ones(3000, 4, device=device), pool[:, :64].sum(0)

    def exchange(group, runs, delays):
        if delays[group.rank()]:
            torch.cuda._sleep(delays[group.rank()])
        own = runs[group.rank()]
        x = pool[group.rank(), own]
        sent = ng.moe.dispatch(x, ids[own], ones[own], 16, group=group, capacity=10000, wire=None)
        summed = ng.comm.all_reduce(pool[group.rank(), :64], group=group)
        return x, ids[own], ng.moe.combine(sent.rows, sent), summed

    streams.warm_up(lambda group: exchange(group, [slice(0, 2000)] * 4, [1] * 4))
    streams.warm_up(lambda group: exchange(group, [slice(0, 1)] * 4, [1] * 4))
    wrong = torch.zeros((), dtype=torch.int64, device=device)
    for _ in range(500):
        starts = [16 * chance.randrange(60) for _ in range(4)]
        runs = [slice(start, start + round(2000 ** chance.random())) for start in starts]
        delays = [chance.randrange(200_000) * (chance.random() < 0.2) for _ in range(4)]
        for x, chosen, out, summed in streams.run(lambda group: exchange(group, runs, delays)):  # noqa: B023
            wrong += (out != x * (chosen >= 0).sum(1, keepdim=True)).sum() + (summed != total).sum()
    streams.check()
    assert wrong == 0
