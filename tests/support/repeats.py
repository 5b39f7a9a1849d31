"""A layer whose ranks are streams, run again: eagerly, and from a CUDA graph."""

import torch

from support.compare import assert_all_near, assert_all_same
from support.layers import TOLERANCE, Layer
from support.synchronization import forbidding_synchronization


def assert_repeats_keep_their_bits(streams, work, repeats):
    """And that the host never waits for the GPU."""
    streams.warm_up(work)
    first = [t for own in streams.run(work) for t in own]
    assert torch.stack([(t == t).all() for t in first]).all()
    with forbidding_synchronization():
        same = [
            (a == b).all()
            for _ in range(repeats)
            for a, b in zip((t for own in streams.run(work) for t in own), first, strict=True)
        ]
    streams.check()
    assert torch.stack(same).all()


def assert_a_graph_replays_with_new_routing(streams, layers, options):
    """The layers have 32 experts in all."""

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
