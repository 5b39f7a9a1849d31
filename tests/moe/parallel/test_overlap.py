"""Tokens in chunks, whose exchanges run beside each other's GEMMs."""

import contextlib
import functools
import random
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.comm.control import member_of
from narrowgauge.comm.distributed import Distributed
from narrowgauge.comm.side_stream import SideStream
from narrowgauge.moe import mlp
from narrowgauge.moe.parallel.distributed import planning
from narrowgauge.runtime.context import watching_launches
from support.adapted import Adapted
from support.compare import assert_all_near, assert_all_same
from support.families import Experts
from support.happens_before import recording_streams
from support.layers import TOLERANCE, Layer
from support.links import slowing_exchanges
from support.ops import opcheck_calls
from support.ranks import worlds

CPU = torch.device("cpu")
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in is for the CPU's streams")


@contextlib.contextmanager
def in_chunks(group, chunks):
    ng.comm.configure(group, chunks=chunks)
    try:
        yield
    finally:
        ng.comm.configure(group, chunks=1)


def run_layer(group, *tensors, chunks, **options):
    with in_chunks(group, chunks):
        return Layer(*tensors).run(group=group, **options)


def across(world, function, layer, tokens, **options):
    return world.run(function, [tuple(own) for own in layer.split(tokens)], **options)


def joined(results):
    return [torch.cat(pieces) for pieces in zip(*results, strict=True)]


def assert_like_one_chunk(world, results, wanted, recipe):
    """Each token's own results have the same bits. wgrad adds in another order, and casts other blocks."""
    if world.kind == "distributed":
        # The reference's sums are those of BLAS, whose order follows the number of rows.
        assert_all_near(results[:3], wanted[:3], 0.001)
    else:
        assert_all_same(results[:3], wanted[:3])
    assert_all_near(results[3:], wanted[3:], 0.004 if recipe == "bf16" else 0.06)


@worlds(distributed=(2, 3), streams=(3,))
def test_any_chunks_of_any_tokens_give_what_one_chunk_gives(world):
    chance = random.Random(world.size)
    for case in range(8):
        recipe, chunks = ("bf16", "fp8", "mxfp8", "fp8")[case % 4], chance.choice([2, 3, 5])
        tokens = [chance.choice([0, 1, 7, 50, 330]) for _ in range(world.size - 1)] + [chance.randint(1, 600)]
        chance.shuffle(tokens)
        sizes = chance.choice([(128, 128), (144, 48)])
        layer = Layer.draw(sum(tokens), *sizes, world.size * chance.randint(1, 2), chance.randint(1, 3), CPU)
        layer.ids[:: chance.randint(2, 9), 0] = -1
        options = {"recipe": recipe, "pair": case >= 4, "capacity": chunks * layer.ids.numel()}
        results, wanted = (
            joined(across(world, run_layer, layer, tokens, chunks=n, **options)) for n in (chunks, 1)
        )
        assert_like_one_chunk(world, results, wanted, recipe)
        assert_all_near(results, layer.exact(), TOLERANCE[recipe])


def run_adapted(group, *tensors, name, format, chunks, **options):
    with in_chunks(group, chunks):
        return Adapted(Experts(*tensors[:-4]), tensors[-4:]).run(name, format, group=group, **options)


@worlds(distributed=(2,), streams=(2,))
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
@pytest.mark.parametrize(("name", "format"), [("gpt-oss", None), ("nemotron", None), ("biased", "nvfp4")])
def test_biases_adapters_and_frozen_weights(world, name, format, recipe):
    tuned = Adapted.draw(name, 60, 160, 96, 4, 2, CPU)
    shares = [(*own.layer, *own.factors) for own in tuned.split([37, 23])]
    options = {"name": name, "format": format, "recipe": recipe, "capacity": 192}
    results, wanted = (joined(world.run(run_adapted, shares, chunks=n, **options)) for n in (3, 1))
    assert_like_one_chunk(world, results, wanted, recipe)
    assert_all_near(results[-6:], wanted[-6:], 0.004)


def train_only(group, *tensors, chunks):
    layer, results = Layer(*tensors), []
    with in_chunks(group, chunks):
        for trained in (0, 2, 3, 4):
            given = [t.detach().requires_grad_(index == trained) for index, t in enumerate(layer[:5])]
            with ng.moe.cast_weights("recast"):
                out = ng.moe.experts(*given, group=group, capacity=128)
                results += torch.autograd.grad(out, given[trained], layer.grad)
        with torch.inference_mode():
            return [ng.moe.experts(*layer[:5], group=group, capacity=128), *results]


@worlds(distributed=(2,), streams=(2,))
def test_inference_and_each_gradient_alone(world):
    layer = Layer.draw(40, 32, 16, 4, 2, CPU)
    results, wanted = (joined(across(world, train_only, layer, [25, 15], chunks=n)) for n in (2, 1))
    assert_like_one_chunk(world, results, wanted, "fp8")


def record(group, *tensors, chunks, **options):
    grids = []
    with (
        in_chunks(group, chunks),
        recording_streams(group) as recorder,
        watching_launches(
            lambda each: each.kernel.endswith(("_dispatch", "_combine")) and grids.append(each.programs)
        ),
    ):
        results = Layer(*tensors).run(group=group, **options)
    return results, recorder.races, recorder.gemms_beside(), grids


def schedule(chunks):
    """The GEMMs beside each exchange, forward and then backward."""
    rows = ["rows", "rows"]

    def one_way(last_chunk, after):
        middle = [("combine", rows), ("dispatch", rows)] * (chunks - 2)
        return [("dispatch", []), ("dispatch", rows), *middle, ("combine", last_chunk), ("combine", after)]

    return one_way(rows, []) + one_way(["rows", "wgrad", "rows"], ["wgrad"])


@on_the_cpu
@worlds(distributed=(2,))
@pytest.mark.parametrize(("recipe", "chunks"), [("fp8", 2), ("bf16", 4)])
def test_exchanges_run_beside_gemms_and_nothing_races(world, recipe, chunks):
    layer = Layer.draw(40, 128, 128, 4, 2, CPU)
    for _, races, beside, _ in across(
        world, record, layer, [33, 7], chunks=chunks, recipe=recipe, capacity=160
    ):
        assert not races
        assert beside == schedule(chunks)


def list_the_side_streams_work(group, *tensors):
    with in_chunks(group, 3), recording_streams(group) as recorder:
        Layer(*tensors).run(group=group, capacity=160)
    return recorder.on_the_side


@on_the_cpu
@worlds(distributed=(2,))
def test_no_kernel_stands_before_a_collective_where_a_gemm_could_take_its_sms(world):
    for names in across(world, list_the_side_streams_work, Layer.draw(40, 128, 128, 4, 2, CPU), [33, 7]):
        # The other is the hosts' comparison of the call.
        assert names == {"all_to_all_single", "exchange"}


@on_the_cpu
@worlds(kernels=(2,))
@pytest.mark.parametrize(("recipe", "tokens"), [("fp8", [9, 3]), ("bf16", [0, 12])])
def test_the_same_on_symmetric_memory_where_they_leave_sms_to_the_gemms(world, recipe, tokens):
    layer = Layer.draw(12, 32, 128, 4, 2, CPU)
    results, races, beside, grids = zip(
        *across(world, record, layer, tokens, chunks=2, recipe=recipe, capacity=40), strict=True
    )
    assert races == ([], [])
    assert beside == (schedule(2),) * 2
    # The first two and the last two carry the routing weights.
    assert grids == ([2, 2, *(1 if gemms else 2 for _, gemms in schedule(2)), 2, 2],) * 2
    wanted = joined(across(world, run_layer, layer, tokens, chunks=1, recipe=recipe, capacity=40))
    assert_like_one_chunk(world, joined(results), wanted, recipe)


def record_with_a_flaw(group, *tensors, flaw):
    def start(self, work):
        if flaw != "the side stream starts early":
            self._side.wait_stream(self._current)
        if flaw != "the GEMMs start early":
            self._current.wait_stream(self._side)
        self._work = (lambda: None) if flaw == "the tensors are let go" else work
        with self._streams.stream(self._side):
            work()

    changes = (
        {"join": lambda self: None, "__del__": lambda self: None} if flaw == "no join" else {"start": start}
    )
    with mock.patch.multiple(SideStream, **changes):
        return record(group, *tensors, chunks=2, capacity=32)[1]


@on_the_cpu
@worlds(distributed=(2,))
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("the side stream starts early", "races with"),
        ("the GEMMs start early", "races with"),
        ("the tensors are let go", "memory is freed"),
        ("no join", "races with"),
    ],
)
def test_the_stand_in_notices_each_missing_wait(world, flaw, words):
    for races in across(world, record_with_a_flaw, Layer.draw(16, 32, 16, 4, 2, CPU), [8, 8], flaw=flaw):
        assert any(words in race for race in races)


@on_the_cpu
@worlds(kernels=(2,))
def test_the_stand_in_notices_a_result_that_is_still_on_its_way(world):
    for races in across(world, record_with_a_flaw, Layer.draw(4, 32, 16, 2, 1, CPU), [2, 2], flaw="no join"):
        assert any("the call returns" in race for race in races)


def fail_in_a_phase(group, *tensors):
    with in_chunks(group, 2), recording_streams(group) as recorder:
        with mock.patch.object(mlp, "fprop", side_effect=MemoryError), contextlib.suppress(MemoryError):
            Layer(*tensors).run(group=group, capacity=32)
        names = [name for name, _ in recorder.gemms_beside()]
    return names, recorder.races


@on_the_cpu
@worlds(distributed=(2,))
def test_an_error_frees_nothing_that_is_on_its_way(world):
    results = across(world, fail_in_a_phase, Layer.draw(16, 32, 16, 4, 2, CPU), [8, 8])
    assert results == [(["dispatch", "dispatch"], [])] * 2


def count_what_is_done_once(group, *tensors, chunks):
    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy(mlp, "cast_weight") as casts,
        spy(mlp, "wgrad") as wgrads,
        spy(planning, "_read_splits") as reads,
        spy(Distributed, "dense") as counts,
        spy(Distributed, "swap_rows") as swaps,
        ng.moe.cast_weights("recast"),
    ):
        run_layer(group, *tensors, chunks=chunks, capacity=128)
    # Each chunk's rows and routing weights cross six times in all. The other exchange is of the routes.
    return [each.call_count for each in (casts, wgrads, reads, counts)], swaps.call_count - 6 * chunks


@worlds(distributed=(2,))
def test_casts_wgrads_and_the_routing_are_not_repeated_for_each_chunk(world):
    layer = Layer.draw(32, 32, 128, 4, 2, CPU)
    for chunks in (1, 4):
        assert (
            across(world, count_what_is_done_once, layer, [16, 16], chunks=chunks) == [([4, 2, 1, 1], 1)] * 2
        )


def run_slowed(group, *tensors):
    chance, sizes = random.Random(group.rank()), []
    options = {"chunks": 2, "capacity": 64}
    with slowing_exchanges(lambda size: sizes.append(size) or chance.choice([0, 0.003])):
        slowed = run_layer(group, *tensors, **options)
    assert_all_same(slowed, run_layer(group, *tensors, **options))
    return sizes


@worlds(distributed=(2,))
def test_a_slowed_link_is_charged_for_every_byte_and_changes_no_bit(world):
    layer = Layer.draw(24, 256, 16, 4, 2, CPU)
    # Every token goes to both ranks.
    layer.ids.copy_(torch.tensor([1, 2]))
    rows = [tokens * size for size in (264, 512) for tokens in (8, 4)]
    for routes, *sizes in across(world, run_slowed, layer, [12, 12]):
        assert routes == 12 * 2 * 4
        assert sorted(sizes) == sorted([*rows, 8 * 2 * 4, 4 * 2 * 4] * 2)


def with_default_capacity(group, *tensors):
    with mock.patch.object(member_of(group), "max_tokens", None):
        return run_layer(group, *tensors, chunks=3, recipe="bf16")


@worlds(distributed=(2,))
def test_the_default_capacity_holds_the_worst_routing(world):
    layer = Layer.draw(50, 32, 16, 4, 2, CPU)
    layer.ids.zero_()
    assert_all_near(joined(across(world, with_default_capacity, layer, [25, 25])), layer.exact(), 0.01)


def run_static(group, *tensors):
    options = {"group": group, "recipe": "bf16", "expert_capacity": 5}
    with in_chunks(group, 2):
        _, dropped = ng.moe.experts(*tensors[:5], return_dropped=True, **options)
        return *Layer(*tensors).run(**options), dropped[None]


@worlds(distributed=(3,), streams=(3,))
def test_a_static_capacity_is_shared_out_among_the_chunks(world):
    layer, tokens = Layer.draw(43, 32, 16, 3, 2, CPU), [30, 0, 13]
    layer.ids[::7, 1] = 3
    kept = layer.ids.clone()
    for chunk in kept.split([16, 14, 8, 5]):
        for expert in range(3):
            chunk[(chunk == expert) & ((chunk == expert).flatten().cumsum(0).view_as(chunk) > 3)] = -1
    *results, dropped = joined(across(world, run_static, layer, tokens))
    assert_all_near(results, layer._replace(ids=kept).exact(), TOLERANCE["bf16"])
    assert dropped.sum() == (kept == -1).sum() > 0


def fail_and_recover(group, *tensors, chunks, capacity):
    out, options = None, {"group": group, "recipe": "bf16"}
    with in_chunks(group, chunks[group.rank()]), pytest.raises(ng.comm.CommError) as error:  # noqa: PT012
        out = ng.moe.experts(*tensors[:5], capacity=capacity, **options)
        ng.comm.check(group)
    ng.comm.reset(group)
    with in_chunks(group, 2):
        return str(error.value), out, ng.moe.experts(*tensors[:5], capacity=64, **options)


@worlds(kernels=(2,), distributed=(2,))
@pytest.mark.parametrize(
    ("chunks", "capacity", "words"),
    [
        ((1, 2), 64, ["ranks 0 and 1 both called moe.dispatch", "capacities, chunks"]),
        ((2, 2), 24, ["rank 1 was sent 16 rows", "each chunk has 1 / n"]),
    ],
    ids=["mismatch", "overflow"],
)
def test_a_fault_is_named_on_every_rank(world, chunks, capacity, words):
    layer = Layer.draw(16, 16, 16, 2, 2, CPU)
    layer.ids.view(2, 2, -1).copy_(torch.tensor([[0], [1]]))[:, 0, ::2] = -1
    results = across(world, fail_and_recover, layer, [8, 8], chunks=chunks, capacity=capacity)
    for (said, out, later), want in zip(results, layer.exact()[0].chunk(2), strict=True):
        assert all(word in said for word in words), said
        assert out is None or out.isnan().all()
        assert_all_near([later], [want], TOLERANCE["bf16"])


def fall_back(group, *tensors, options, words):
    with pytest.warns(UserWarning, match=f"{words} cannot overlap"):
        results = run_layer(group, *tensors, chunks=2, capacity=32, **options)
    assert_all_same(results, run_layer(group, *tensors, chunks=1, capacity=32, **options))


@worlds(distributed=(2,))
def test_a_layer_that_cannot_overlap_says_so_and_runs_in_one_chunk(world):
    layer = Layer.draw(16, 32, 16, 4, 2, CPU)
    across(world, fall_back, layer, [8, 8], options={"recipe": "nvfp4"}, words="the recipe 'nvfp4'")
    options = {"activation": functools.partial(torch.nn.functional.glu, dim=1)}
    across(world, fall_back, layer, [8, 8], options=options, words="a norm in Python")


@pytest.mark.parametrize("chunks", [0, 17, 2.0])
def test_a_bad_number_of_chunks_is_refused(chunks):
    with pytest.raises((TypeError, ValueError), match="chunks must be"):
        ng.comm.configure(chunks=chunks)


def compile_and_checkpoint(group, *tensors, backend):
    experts = functools.partial(ng.moe.experts, group=group, expert_capacity=12)
    torch.compiler.reset()
    recomputed = functools.partial(checkpoint, experts, use_reentrant=False)
    compiled = torch.compile(recomputed, fullgraph=True, backend=backend, dynamic=True)
    with in_chunks(group, 2):
        return [Layer(*tensors).run(run) for run in (experts, recomputed, compiled)]


@worlds(distributed=(2,))
def test_compiled_and_checkpointed_calls_give_the_same_bits(world, device):
    layer, backend = Layer.draw(30, 32, 16, 4, 2, CPU), "inductor" if device.type == "cuda" else "aot_eager"
    for eager, *others in across(world, compile_and_checkpoint, layer, [19, 11], backend=backend):
        for results in others:
            assert_all_same(results, eager)


def compile_for_any_length(group, first, other, recipe):
    def experts(x, *others):
        return ng.moe.experts(x, *others, group=group, recipe=recipe, capacity=8 * x.shape[0])

    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=True)
    with in_chunks(group, 2):
        first.run(compiled)
        with torch.compiler.set_stance("fail_on_recompile"):
            results = other.run(compiled)
        return results, other.run(experts)


@worlds(distributed=(2,))
@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
def test_a_capacity_that_follows_the_tokens_compiles_once(world, recipe):
    first, other = (Layer.draw(2 * tokens, 32, 16, 6, 2, CPU).split([tokens] * 2) for tokens in (40, 104))
    for compiled, eager in world.run(
        compile_for_any_length, list(zip(first, other, strict=True)), recipe=recipe
    ):
        assert_all_same(compiled, eager)


def check_ops(group, *tensors):
    with in_chunks(group, 2):
        return opcheck_calls(lambda: Layer(*tensors).run(group=group, capacity=16))


@worlds(distributed=(2,))
def test_opcheck(world):
    layer = Layer.draw(16, 32, 16, 4, 2, CPU)
    layer.ids.copy_(torch.arange(32).view(16, 2) % 4)
    for names in across(world, check_ops, layer, [8, 8]):
        assert {"plan_dispatch", "experts", "experts_backward"} <= set(names)
