"""Chunks on real streams: late exchanges and late GEMMs, CUDA graphs, and memory that is reused."""

import random

import pytest
import torch

import narrowgauge as ng
from support.layers import Layer
from support.links import slowing_exchanges
from support.repeats import assert_a_graph_replays_with_new_routing, assert_repeats_keep_their_bits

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
        assert_repeats_keep_their_bits(streams, work, 20)


@each_mode
def test_a_cuda_graph_replays_with_new_routing(streams, layers, options):
    assert_a_graph_replays_with_new_routing(streams, layers, options)


@pytest.mark.hopper
def test_hoppers_casts_write_wgrads_operands_without_a_copy(streams, layers, launches):
    streams.warm_up(lambda group: layers[group.rank()].run(group=group, capacity=15000))
    assert launches.count("hopper_activation_backward_cast") == 4 * 3
    assert "scatter_chunk_rows" not in launches
