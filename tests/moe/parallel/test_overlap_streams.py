"""Chunks on real streams: late exchanges and late GEMMs, CUDA graphs, and memory that is reused."""

import random

import pytest
import torch

import narrowgauge as ng
from support.compare import assert_all_near, assert_all_same
from support.layers import TOLERANCE, Layer
from support.links import slowing_exchanges
from support.synchronization import forbidding_synchronization

pytestmark = pytest.mark.gpu
each_mode = pytest.mark.parametrize(
    "options",
    [{"recipe": "fp8", "capacity": 15000}, {"recipe": "bf16", "capacity": 15000}, {"expert_capacity": 201}],
    ids=["fp8", "bf16", "static"],
)


@pytest.fixture
def streams(device):
    from narrowgauge.comm.streams import Streams

    streams = Streams(4, device)
    for group in streams.groups:
        ng.comm.configure(group, chunks=3)
    return streams


@pytest.fixture
def layers(device):
    return Layer.draw(4096, 512, 256, 32, 8, device).split([1500, 0, 596, 2000])


@each_mode
def test_no_timing_changes_a_bit_and_the_host_never_waits(streams, layers, options):
    chance = random.Random(0)

    def work(group):
        torch.cuda._sleep(chance.randrange(1, 400_000))
        results = layers[group.rank()].run(group=group, **options)
        # Memory that was freed too early would be handed out here.
        for size in (2**16, 2**20, 2**22, 2**24):
            results[0].new_full((size,), torch.nan)
        return results

    with slowing_exchanges(lambda _: chance.choice([0, 2e-5, 1e-3])):
        streams.warm_up(work)
        first = [t for own in streams.run(work) for t in own]
        assert torch.stack([(t == t).all() for t in first]).all()
        with forbidding_synchronization():
            same = [
                (a == b).all()
                for _ in range(20)
                for a, b in zip((t for own in streams.run(work) for t in own), first, strict=True)
            ]
    streams.check()
    assert torch.stack(same).all()


@each_mode
def test_a_cuda_graph_replays_with_new_routing(streams, layers, options):
    def work(group):
        return layers[group.rank()].run(group=group, **options)

    replay, results = streams.capture(work)
    for layer in layers:
        layer.ids.copy_((layer.ids.flip(0) + 5) % 33)
    replay()
    streams.check()
    for replayed, eager in zip(results, streams.run(work), strict=True):
        assert_all_same(replayed, eager)
    if "capacity" in options:
        whole = Layer(*map(torch.cat, zip(*layers, strict=True)))
        joined = map(torch.cat, zip(*results, strict=True))
        assert_all_near(joined, whole.exact(), TOLERANCE[options["recipe"]])


@pytest.mark.hopper
def test_hoppers_casts_write_wgrads_operands_without_a_copy(streams, layers, launches):
    streams.warm_up(lambda group: layers[group.rank()].run(group=group, capacity=15000))
    assert launches.count("hopper_activation_backward_cast") == 4 * 3
    assert "scatter_chunk_rows" not in launches
