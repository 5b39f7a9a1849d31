"""The library's operations give the same bits from a plan, at token counts that it was not traced at."""

import contextlib
import functools
import weakref
from unittest import mock

import pytest
import torch

import narrowgauge as ng
from narrowgauge.comm import members
from narrowgauge.comm.calls import Call
from narrowgauge.comm.control import member_of
from narrowgauge.comm.distributed import Distributed
from narrowgauge.optim import heuristics
from narrowgauge.runtime import launch, plans
from narrowgauge.runtime.context import watching_launches
from support import offline, ranks
from support.adapted import Adapted
from support.compare import assert_all_same, assert_same_cast
from support.dense import Dense
from support.layers import Layer
from support.problems import Problem, gaussian
from support.replaying import never_replaying, planning_on

each_backend = pytest.mark.parametrize("name", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
each_recipe = pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "nvfp4", "bf16"])


@contextlib.contextmanager
def all_replayed():
    launched = []
    with watching_launches(launched.append):
        yield
    assert launched
    assert [each.kernel for each in launched if not each.is_replayed] == []


def assert_replays_match(first, others, device):
    with planning_on(device):
        with never_replaying():
            wanted = [run() for run in others]
        first(), first()
        with all_replayed():
            got = [run() for run in others]
    for own, want in zip(got, wanted, strict=True):
        assert_all_same(own, want)


@each_backend
def test_an_adapted_dense_layer(name, device):
    first, *others = (Dense.draw(leading, 128, 128).run for leading in ((2, 9), (3, 7), (2, 100)))
    with ng.backend(name):
        assert_replays_match(first, others, device)


@pytest.mark.gpu
@each_backend
@each_recipe
def test_grouped_mm(name, recipe, device):
    sizes = [(70, 131), (0, 2), (128, 128), (5, 1000), (3000, 1)]
    problems = [Problem.draw(each, 144, 80, device, bias=True) for each in sizes]
    first, *others = (functools.partial(problem.run, recipe=recipe) for problem in problems)
    with ng.backend(name):
        assert_replays_match(first, others, device)


@pytest.mark.gpu
@each_backend
@each_recipe
@pytest.mark.parametrize("width", [128, 40])
def test_the_layer(width, name, recipe, device):
    layers = [Layer.draw(tokens, 144, width, 5, 2, device) for tokens in (300, 301, 3, 128, 257, 2000)]
    first, *others = (functools.partial(layer.run, recipe=recipe) for layer in layers)
    with ng.backend(name):
        assert_replays_match(first, others, device)


@pytest.mark.gpu
@each_recipe
def test_a_captured_plan_reads_new_values(recipe, device):
    place, other = (Problem.draw([size, 201 - size], 144, 80, device) for size in (70, 128))
    with never_replaying():
        wanted = other.run(recipe=recipe)
    place.run(recipe=recipe), place.run(recipe=recipe)
    with all_replayed(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = place.run(recipe=recipe)
    place.offs.copy_(other.offs), graph.replay()
    assert_all_same(got, wanted)


@pytest.mark.gpu
def test_plans_take_no_more_memory(device):
    layers = [Layer.draw(tokens, 512, 256, 8, 2, device) for tokens in (4000, 3001, 4096, 2500)]

    def peak():
        torch.cuda.reset_peak_memory_stats()
        for layer in layers:
            layer.run()
        return torch.cuda.max_memory_allocated()

    with never_replaying():
        without = peak()
    peak()
    with all_replayed():
        assert peak() <= 1.01 * without


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_micro_casts(format, device):
    def cast(rows):
        x, offs = gaussian(rows, 64, device=device), torch.tensor([5, rows - 1], device=device).int()
        return ng.quantize(x, format, offs=offs, swizzle=True)

    with ng.backend("triton"), planning_on(device):
        cast(40), cast(40)
        with all_replayed():
            got = cast(133)
        with never_replaying():
            assert_same_cast(got, cast(133))


@pytest.mark.parametrize("on_gram_matrix", [False, True])
def test_newton_schulz(on_gram_matrix, device, monkeypatch):
    if on_gram_matrix:
        monkeypatch.setattr(heuristics, "_SMALL", 0)
    first, other = (gaussian(2, 16, 48, device=device, seed=seed) for seed in range(2))
    run = functools.partial(ng.optim.newton_schulz, steps=3)
    with ng.backend("triton"):
        assert_replays_match(lambda: run(first), [lambda: [run(other)]], device)


def run_in_a_group(group, first, other, **options):
    """Each rank's results without plans and with them, and the launches that no plan made."""
    options, launched = {"group": group, "capacity": 64, **options}, []
    with planning_on(ranks.own_device()):
        with never_replaying():
            wanted = other.run(**options)
        first.run(**options), first.run(**options)
        with watching_launches(launched.append):
            got = other.run(**options)
        plans.forget()
    return wanted, got, [each.kernel for each in launched if not each.is_replayed], len(launched)


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@ranks.worlds(kernels=(2,))
def test_the_layer_in_a_group(recipe, world):
    cpu = torch.device("cpu")
    first, other = (Layer.draw(sum(each), 32, 16, 2, 2, cpu).split(each) for each in ([4, 6], [9, 3]))
    for wanted, got, unplanned, launched in world.run(
        run_in_a_group, list(zip(first, other, strict=True)), recipe=recipe
    ):
        assert_all_same(got, wanted)
        assert (unplanned, bool(launched)) == ([], True)


def run_adapted_in_a_group(group, first, other, transport, chunks, **options):
    member = member_of(group)
    symmetric = {first.layer.x.device: None} if transport == "distributed" else member.symmetric
    with mock.patch.multiple(member, chunks=chunks, symmetric=symmetric):
        return run_in_a_group(group, first, other, name="biased", **options)


def assert_only_exchanges_are_unplanned(world, **options):
    cpu = torch.device("cpu")
    first, other = (
        Adapted.draw("biased", sum(each), 32, 16, 2, 2, cpu).split(each) for each in ([4, 6], [9, 3])
    )
    for wanted, got, unplanned, launched in world.run(
        run_adapted_in_a_group, list(zip(first, other, strict=True)), **options
    ):
        assert_all_same(got, wanted)
        assert [kernel for kernel in unplanned if "gemm" in kernel or "activate" in kernel] == []
        assert launched - len(unplanned) >= 6 * options["chunks"]


@pytest.mark.parametrize(
    ("transport", "chunks", "recipe"),
    [("distributed", 1, "fp8"), ("distributed", 3, "bf16"), ("symmetric", 2, "fp8")],
)
@ranks.worlds(kernels=(2,))
def test_the_layer_around_exchanges_that_no_plan_holds(transport, chunks, recipe, world):
    assert_only_exchanges_are_unplanned(world, transport=transport, chunks=chunks, recipe=recipe)


@pytest.mark.nccl
@pytest.mark.xdist_group("processes")
@pytest.mark.parametrize(("chunks", "recipe"), [(1, "fp8"), (3, "fp8"), (2, "bf16")])
def test_the_layer_around_nccls_exchanges(chunks, recipe, nccl_processes):
    world = nccl_processes.world(2, "kernels")
    assert_only_exchanges_are_unplanned(world, transport="distributed", chunks=chunks, recipe=recipe)


class TestAPlanOfAGroup:
    @pytest.fixture
    def grids(self, monkeypatch):
        """Of each launch, and whether it was replayed. None of them runs."""
        monkeypatch.setattr(launch, "_run", lambda *_: None)
        launched = []
        with planning_on(torch.device("cpu")), watching_launches(lambda each: launched.append(each[1::2])):
            yield launched

    @pytest.fixture
    def gather(self, grids):
        @plans.planned
        def gather(x, name):
            transport = members.find_member(name).symmetric[x.device]
            return transport.dense(x.clone(), Call(gather_dim=0))

        gather = functools.partial(gather, torch.empty(2**20), offline.lone_rank(2).group_name)
        for _ in range(3):
            gather()
        assert grids[-1][1]
        return gather

    def test_follows_its_configuration(self, gather, grids):
        assert grids[-1][0] > 2
        members.find_member(gather.args[1]).configure(None, 2)
        gather()
        assert grids[-1] == (2, False)

    def test_does_not_serve_another_of_the_same_name(self, gather, grids):
        members.virtual_members[gather.args[1]] = members.find_member(offline.lone_rank(2).group_name)
        gather()
        assert not grids[-1][1]

    def test_raises_a_known_fault(self, gather, grids, monkeypatch):
        (workspace,) = members.find_member(gather.args[1]).workspaces()
        workspace._mirrored[0] = 1
        monkeypatch.setattr("narrowgauge.comm.faults.from_word", lambda *_: RuntimeError("a peer is late"))
        with pytest.raises(RuntimeError, match="a peer is late"):
            gather()
        assert len(grids) == 3

    def test_lets_the_workspace_go_with_it(self, gather):
        workspace = weakref.ref(offline._lone.pop().workspaces()[0])
        assert workspace() is None

    def test_is_refused_on_torchs_transport(self, grids):
        runs = []
        function = plans.planned(lambda x: (Distributed(mock.Mock(rank=0, size=1)), runs.append(x))[1])
        for _ in range(4):
            function(torch.empty(1))
        assert len(runs) == 4
