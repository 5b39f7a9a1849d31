"""Eight ranks that really run at once, where races show."""

import itertools
import random

import pytest
import torch

import narrowgauge as ng
from narrowgauge.comm import layout
from support.synchronization import forbidding_synchronization

pytestmark = pytest.mark.gpu
RANKS, WIDTH, MOST_ROWS = 8, 256, 2048
KINDS = [
    *(
        (name, None, symmetric)
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "all_to_all_v")
        for symmetric in (False, True)
    ),
    ("all_reduce", "fp8", False),
    ("all_gather", "fp8", False),
    ("all_to_all_v", "mxfp8", False),
    *((name, None, False) for name in ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")),
]


@pytest.fixture
def streams(device):
    from narrowgauge.comm.streams import Streams

    return Streams(RANKS, device)


class Mixer:
    """Random collectives on small integers, so that every right value is known exactly."""

    def __init__(self, streams):
        device, self.chance = streams.device, random.Random(0)
        generator = torch.Generator(device).manual_seed(0)
        self.pool = torch.randint(
            -3, 4, (RANKS, 2 * MOST_ROWS, WIDTH), generator=generator, device=device
        ).bfloat16()
        self.shuffle = torch.eye(WIDTH, dtype=torch.bfloat16, device=device).roll(1, 1)
        self.splits = torch.arange(MOST_ROWS, device=device)[:, None].repeat(1, RANKS)
        self.shared = streams.run(
            lambda group: ng.comm.empty((MOST_ROWS, WIDTH), dtype=torch.bfloat16, group=group)
        )

    def draw(self, kind, rows=None):
        rows = rows or RANKS * round((MOST_ROWS // RANKS) ** self.chance.random())
        # With fewer, a product is cuBLAS's, which loads its kernels while ours wait.
        rows = max(rows, 128) if "matmul" in kind[0] else rows
        delays = [self.chance.randrange(200_000) * (self.chance.random() < 0.1) for _ in range(RANKS)]
        return (*kind, self.chance.randrange(MOST_ROWS), rows, delays)

    def call(self, group, name, wire, symmetric, start, rows, delays):
        if delays[group.rank()]:
            torch.cuda._sleep(delays[group.rank()])
        x = self.pool[group.rank(), start : start + rows]
        x = self.shared[group.rank()][:rows].copy_(x) if symmetric else x
        if "matmul" in name:
            return getattr(ng.fused, name)(x, self.shuffle, group=group)
        if name == "all_to_all_v":
            return ng.comm.all_to_all_v(x, self.splits[rows // RANKS], capacity=rows, group=group, wire=wire)[
                0
            ]
        options = {"src": start % RANKS} if name == "broadcast" else {"wire": wire}
        return getattr(ng.comm, name)(x, group=group, **options)

    def is_wrong(self, results, name, wire, symmetric, start, rows, delays):
        xs = self.pool[:, start : start + rows]
        xs = xs.roll(1, 2) if "matmul" in name else xs
        if "reduce" in name:
            want = xs.sum(0).view(RANKS if "scatter" in name else 1, -1, WIDTH)
        elif "gather" in name:
            want = xs.flatten(0, 1)
        elif name == "broadcast":
            want = xs[start % RANKS]
        else:
            want = xs.unflatten(1, (RANKS, -1)).transpose(0, 1).flatten(1, 2)
        most = 0 if wire is None or wire == "mxfp8" else 1.5 if "reduce" in name else 0.15
        return ~((torch.stack(results) - want).abs() <= most).all()


def test_mixed_collectives_with_random_delays(streams, is_soaking):
    mixer = Mixer(streams)

    def work(calls):
        return lambda group: [mixer.call(group, *call) for call in calls]

    streams.warm_up(work([mixer.draw(kind, rows) for kind in KINDS for rows in (RANKS, 256, 512, MOST_ROWS)]))
    streams.run(lambda group: len([mixer.pool.new_empty(size) for size in (2**28, *[2**18] * 128)]))
    memory = []
    for _ in range(1000 if is_soaking else 100):
        calls = [mixer.draw(mixer.chance.choice(KINDS)) for _ in range(100)]
        with forbidding_synchronization():
            results = streams.run(work(calls))
        streams.check()
        wrong = [mixer.is_wrong(outs, *call) for *outs, call in zip(*results, calls, strict=True)]
        assert [
            call for call, is_wrong in zip(calls, torch.stack(wrong).tolist(), strict=True) if is_wrong
        ] == []
        del results
        memory.append(torch.cuda.memory_allocated())
    assert memory[-1] <= memory[1] + 2**20


def test_mixed_collectives_in_graphs_with_random_delays(streams, is_soaking):
    """Without the host to space them out, the ranks run as far apart as the protocol lets them."""
    mixer, (mixes, replays) = Mixer(streams), (45, 200) if is_soaking else (2, 5)
    for _ in range(mixes):
        calls = [mixer.draw(mixer.chance.choice(KINDS)) for _ in range(100)]
        replay, results = streams.capture(
            lambda group, calls=calls: [mixer.call(group, *call) for call in calls]
        )
        check = torch.cuda.CUDAGraph()
        with torch.cuda.graph(check):
            wrong = torch.stack(
                [mixer.is_wrong(outs, *call) for *outs, call in zip(*results, calls, strict=True)]
            )
        for _ in range(replays):
            mixer.pool.random_(-3, 4)
            replay()
            check.replay()
            streams.check()
            assert list(itertools.compress(calls, wrong.tolist())) == []


def test_graphs_replay_with_new_data_after_a_much_larger_call(streams):
    mixer = Mixer(streams)
    calls = [mixer.draw(kind, MOST_ROWS) for kind in KINDS]
    replay, results = streams.capture(lambda group: [mixer.call(group, *call) for call in calls])
    large = torch.ones(2**25, dtype=torch.bfloat16, device=streams.device)
    for _ in range(3):
        assert (streams.run(lambda group: ng.comm.all_reduce(large, group=group))[-1] == RANKS).all()
        mixer.pool.copy_(mixer.pool.roll(1, 0).flip(2))
        replay()
        streams.check()
        assert not any(mixer.is_wrong(outs, *call) for *outs, call in zip(*results, calls, strict=True))


def test_calls_from_different_streams_keep_their_order(streams):
    x = torch.ones(2**22, device=streams.device)
    others = [torch.cuda.Stream() for _ in range(RANKS)]

    def work(group):
        own, other = torch.cuda.current_stream(), others[group.rank()]
        first = ng.comm.all_reduce(x, group=group)
        with torch.cuda.stream(other):
            second = ng.comm.all_reduce(x, op="max", group=group)
        own.wait_stream(other)
        return first + second

    streams.warm_up(work)
    results = streams.run(work)
    streams.check()
    assert all((result == RANKS + 1).all() for result in results)


@pytest.mark.parametrize("name", ["all_gather_matmul", "matmul_all_reduce"])
def test_a_product_without_its_last_rank_ends_in_nan(streams, name):
    x = torch.ones(1024, 1024, dtype=torch.bfloat16, device=streams.device)
    for group in streams.groups:
        ng.comm.configure(group, timeout=0.2)

    def work(group):
        return x if group.rank() == RANKS - 1 else getattr(ng.fused, name)(x, x, group=group)

    streams.warm_up(work)
    results = streams.run(work)
    with pytest.raises(ng.comm.CommError, match=r"rank 7 of the group did not arrive within 0\.2 s"):
        streams.check()
    assert all(result.isnan().all() for result in results[:-1])


@pytest.mark.huge
def test_more_than_2_to_the_31_elements_need_no_more_workspace(device):
    from narrowgauge.comm.streams import Streams

    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    before, streams = torch.cuda.memory_allocated(), Streams(2, device)
    assert torch.cuda.memory_allocated() - before <= 2 * layout.workspace_bytes(66) + 2**22
    x = torch.zeros(2**31 + 4096, dtype=torch.bfloat16, device=device)
    x[-4096:] = 3
    for wire in (None, "int8"):
        streams.warm_up(lambda group, wire=wire: ng.comm.all_reduce(x[:4096], group=group, wire=wire))
        streams.warm_up(lambda group, wire=wire: ng.comm.all_reduce(x, group=group, wire=wire)[:1])
        ends = streams.run(lambda group, wire=wire: ng.comm.all_reduce(x, group=group, wire=wire)[-8192:])
        streams.check()
        assert torch.equal(ends[0], 2 * x[-8192:])
        del ends
    torch.cuda.empty_cache()
