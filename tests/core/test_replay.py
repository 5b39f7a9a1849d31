"""A replayed call launches what the call itself would."""

import itertools
import sys
import types
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import narrowgauge as ng
from narrowgauge.core import graphs, replay, scratch, tape
from narrowgauge.runtime import launch
from support.compare import assert_all_same, assert_same_cast
from support.layers import Layer
from support.problems import Problem, gaussian

CPU = torch.device("cpu")


@pytest.fixture
def played(monkeypatch):
    tapes, play = [], tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda self, *where: tapes.append(self) or play(self, *where))
    return tapes


@pytest.fixture
def graph_launches(monkeypatch):
    launched, run = [], graphs.Graph.launch
    monkeypatch.setattr(
        graphs.Graph, "launch", lambda self, stream: launched.append(self) or run(self, stream)
    )
    return launched


@pytest.fixture
def sent(monkeypatch):
    """Stands in for a Hopper GPU, and gathers what its launcher is sent."""
    import narrowgauge.gemm.hopper
    import narrowgauge.gemm.syrk.hopper
    import narrowgauge.moe.kernels.hopper
    import narrowgauge.quant.micro.hopper  # noqa: F401

    calls = []

    class Kernels(dict):
        def get(self, key):
            return types.SimpleNamespace(key=key)

    class Graph(list):
        def launch(self, stream):
            for kernel, programs, arguments in self:
                launch.run_compiled(kernel, programs, stream, arguments)

    def plain(value):
        if hasattr(value, "base"):
            return vars(value) | {"base": (value.base.data_ptr(), value.base.dtype)}
        return value.data_ptr() if torch.is_tensor(value) else value

    monkeypatch.setattr(launch, "_compiled", Kernels())
    monkeypatch.setattr(launch, "current_stream", lambda gpu: 0)
    monkeypatch.setattr(
        launch,
        "run_compiled",
        lambda kernel, programs, _, values: calls.append([kernel.key, programs, *map(plain, values)]),
    )
    monkeypatch.setattr(graphs, "Graph", Graph)
    monkeypatch.setattr(tape, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(replay, "can_launch_on", lambda tensor: True)
    for name, module in list(sys.modules.items()):
        for query, answer in (
            ("capability", 90),
            ("multiprocessors", 132),
            ("check_ends", None),
            ("choose_backend", "hopper"),
        ):
            if name.startswith("narrowgauge.") and hasattr(module, query):
                monkeypatch.setattr(module, query, lambda *_, answer=answer: answer)
    return calls


def named(calls, tensors):
    """Addresses become the index of the tensor that starts there, or else the order in which they came."""
    names = {tensor.data_ptr(): f"tensor {index}" for index, tensor in enumerate(tensors)}

    def name(value):
        if isinstance(value, dict):
            return value | {"base": (name(value["base"][0]), value["base"][1])}
        return (
            names.setdefault(value, f"temporary {len(names)}")
            if type(value) is int and value > 2**20
            else value
        )

    return [list(map(name, call)) for call in calls]


@pytest.fixture
def alive(sent, monkeypatch):
    """With nothing freed or shared, no address is used twice."""
    tensors = []
    for owner, name in ((torch.Tensor, "new_empty"), (tape, "allocate")):
        allocate = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, f=allocate, **k: tensors.append(f(*a, **k)) or tensors[-1]
        )
    monkeypatch.setattr(scratch.Life, "meets", lambda *_: True)
    return tensors


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_replay_sends_the_same_launches_with_the_new_tensors(recipe, transposed, sent, played, alive):
    steps = []
    for _ in range(4):
        alive.append(problem := Problem.draw([70, 131], 144, 80, CPU, transposed=transposed))
        sent.clear()
        results = problem.run(recipe=recipe)
        steps.append(
            (named(sent, [*problem[:4], *results]), [(t.shape, t.stride(), t.dtype) for t in results])
        )
    assert len(played) == 4
    assert steps[2] == steps[3] == steps[0]


@pytest.mark.parametrize(("recipe", "width"), [("fp8", 128), ("fp8", 48), ("fp8", 40), ("bf16", 48)])
@pytest.mark.parametrize("mode", ["keep", "recast"])
def test_so_does_a_replay_of_the_layer(recipe, width, mode, sent, played, alive):
    steps = []
    for _ in range(3):
        alive.append(layer := Layer.draw(70, 144, width, 3, 2, CPU))
        sent.clear()
        with ng.moe.cast_weights(mode):
            out, *_ = layer.run(recipe=recipe)
        steps.append(named(sent, [*layer, out]))
    # Halves of one tensor interleave, so their casts get no tape.
    untaped = 0 if width == 128 or recipe == "bf16" else 2 if mode == "keep" else 4
    assert sum(len(tape.launches) for tape in played) == len(sent) - untaped
    assert steps[2] == steps[0]


@pytest.mark.parametrize("surroundings", [torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_the_layer_is_replayed_below_autograd_too(surroundings, sent, played):
    layer = Layer.draw(70, 144, 128, 3, 2, CPU)
    for _ in range(3):
        sent.clear()
        with surroundings():
            ng.moe.experts(*layer[:5])
    assert sum(len(tape.launches) for tape in played) == len(sent) == 13


@pytest.fixture
def shortcut(sent):
    shortcut = replay.Shortcut(lambda tensors, options: use(*tensors), ())
    for _ in range(2):
        shortcut.run((torch.ones(4, 4), torch.ones(4, 4)))
    assert shortcut.repeat((torch.ones(4, 4), torch.ones(4, 4)))
    return shortcut


def test_a_shortcut_repeats_only_for_the_same_layouts_and_alignment(shortcut):
    x, shifted = torch.ones(4, 4), torch.ones(17)[1:].view(4, 4)
    for other in (x.T, x[:3], x.double(), x.to_sparse(), x._neg_view(), shifted):
        assert shortcut.repeat((x, other)) is None
    for _ in range(3):
        shortcut.run((x, shifted))
    assert shortcut.repeat((x, shifted)) is None


def test_a_shortcut_gives_way_to_observers_and_can_be_forgotten(shortcut):
    tensors = (torch.ones(4, 4), torch.ones(4, 4))
    for observer in (BaseTorchFunctionMode(), FlopCounterMode(display=False)):
        with observer:
            assert shortcut.repeat(tensors) is None
    replay.forget()
    assert shortcut.repeat(tensors) is None


def test_a_product_that_repeats_builds_no_key(sent, monkeypatch):
    problem = Problem.draw([70, 131], 144, 80, CPU, bias=True)
    problem.run(), problem.run()
    count = len(sent) // 2
    monkeypatch.setattr(replay, "_describe", None)
    problem.run()
    assert len(sent) == 3 * count


def test_a_replayable_call_inside_another_is_on_the_outer_tape(sent, played):
    for _ in range(3):
        sent.clear()
        ng.optim.newton_schulz(torch.empty(64, 64))
        assert len(sent) == 3 + 5 * 3
    assert [len(tape.launches) for tape in played] == [3 + 5 * 3]


@pytest.fixture
def copier(sent, monkeypatch):
    """A replayed function of two launches, whose results are always at one address."""
    result = torch.empty(2)
    monkeypatch.setattr(tape, "allocate", lambda *_: result)

    @replay.replayable
    def function(x):
        out = x.new_empty(2)
        for _ in range(2):
            launch.launch(x.device, launch.Launch(None, 1, (x, out)))
        return [out]

    function(torch.empty(4)), function(torch.empty(4)), sent.clear()
    return function


def test_addresses_that_come_back_get_a_graph_of_their_own(copier, sent, graph_launches):
    x, y = torch.empty(4), torch.empty(4)
    sources = [x, y, x, x, x, y, x, y, y, x]
    for source in sources:
        copier(source)
    assert [call[2] for call in sent] == [source.data_ptr() for source in sources for _ in range(2)]
    first, second, third, fourth = graph_launches
    assert first is second is fourth is not third


def test_no_graph_is_launched_into_a_capture(copier, sent, graph_launches, monkeypatch):
    x = torch.empty(4)
    monkeypatch.setattr(launch, "current_stream", lambda gpu: 7)
    for is_capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=is_capturing: answer)
        for _ in range(5):
            copier(x)
    assert (len(graph_launches), len(sent)) == (2, 20)


def test_without_graphs_the_kernels_are_launched_one_by_one(copier, sent, monkeypatch):
    monkeypatch.setattr(graphs, "Graph", refusing := mock.Mock(side_effect=graphs.Unsupported))
    x = torch.empty(4)
    for _ in range(8):
        copier(x)
    assert (refusing.call_count, len(sent)) == (1, 16)


def test_temporaries_do_not_overlap(sent, played):
    kept = []

    @replay.replayable
    def function(x):
        parts = [x.new_empty(size) for size in (100, 300, 7)]
        kept.append(parts)
        launch.launch(x.device, launch.Launch(None, 1, (x[3:], parts[0], parts[1][5:], parts[2])))
        return [x.new_empty(2)]

    x = torch.empty(20)[4:]
    for _ in range(3):
        function(x)
    source, first, second, third = sent[-1][2:]
    assert (source - x.data_ptr(), first - second, third - first) == (12, 1536 - 20, 512)
    assert (len(kept), played[0].layouts[-1][0]) == (2, (2560,))


def use(*tensors):
    launch.launch(CPU, launch.Launch(None, 1, tensors))
    return [tensors[0].new_empty(1)]


def test_a_temporary_takes_the_memory_of_one_that_is_done_with(sent, played):
    @replay.replayable
    def function(x):
        first, second, third = (x.new_empty(256) for _ in range(3))
        use(x, first), use(first, second)
        return use(second, third)

    for _ in range(3):
        function(torch.empty(4))
    (first, second), (_, third) = (call[2:] for call in sent[-2:])
    assert (second - first, third, played[0].layouts[-1][0]) == (1024, first, (2048,))


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(0, 4)), max_size=20))
@settings(max_examples=200)
def test_temporaries_in_use_together_never_share_a_byte(drawn):
    lives = dict(enumerate(scratch.Life(size, first, first + more) for size, first, more in drawn))
    offsets, total = scratch.lay_out(lives)
    assert all(offset % 512 == 0 for offset in offsets.values())
    for step in range(14):
        spans = [
            (offsets[i], offsets[i] + size)
            for i, (size, *ends) in lives.items()
            if ends[0] <= step <= ends[1]
        ]
        edges = [0, *itertools.chain(*sorted(spans)), total]
        assert edges == sorted(edges)


@pytest.mark.parametrize(
    "work",
    [
        lambda x, y: [x.new_empty(4).zero_()],
        lambda x, y: [x.new_empty(int(x[0]))],
        lambda x, y: [x.repeat(2)],
        lambda x, y: [x.new_empty(4)[:2]],
        lambda x, y: [x.new_empty(4)] * 2,
        lambda x, y: [x[:]],
        lambda x, y: use(x.new_empty(2**29 + 1)),
        lambda x, y: [use(x) for _ in range(513)][-1],
    ],
    ids=[
        "a write",
        "a read",
        "a copy",
        "a part",
        "a result twice",
        "an input",
        "much scratch",
        "many launches",
    ],
)
def test_other_work_is_never_replayed(work, sent, played):
    function = replay.replayable(work)
    for _ in range(3):
        function(torch.ones(4), None)
    assert not played


def test_inputs_that_overlap_are_not_recorded(sent, played):
    function = replay.replayable(lambda x, y: [x.new_empty(4)])
    for _ in range(3):
        function(*torch.ones(2, 8).chunk(2, dim=1))
    assert not played


def test_inputs_side_by_side_in_one_buffer_are_told_apart(sent, played):
    function = replay.replayable(lambda x, y: use(x[3:], y, y[2:]))
    for _ in range(2):
        function(*torch.ones(8).chunk(2))
    function(x := torch.ones(4), y := torch.ones(4))
    assert played
    assert sent[-1][2:] == [x.data_ptr() + 12, y.data_ptr(), y.data_ptr() + 8]


def test_any_change_of_layout_or_option_gets_its_own_tape(sent, played):
    function, x = replay.replayable(lambda x, option: [x.new_empty(4)]), torch.ones(9, 9)
    views = [x[:4, :4], x[:4, :4].T, x[:5, :4], x[:4, 1:5], x[:4, :4].view(torch.int32)]
    for _ in range(3):
        for view, option in itertools.product(views, "ab"):
            function(view, option)
    assert len({id(tape) for tape in played}) == len(played) == 10


def test_ever_new_sizes_take_bounded_memory(sent):
    function = replay.replayable(lambda x: [x.new_empty(4)])
    for size in range(2000):
        function(torch.empty(size))
    assert len(replay._seen) <= 512


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("name", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_replayed_products_have_the_same_bits(name, recipe, device, played, dirty_memory):
    problems = [Problem.draw([size, 201 - size], 144, 80, device, bias=True) for size in (0, 70, 128, 5, 200)]
    with ng.backend(name):
        results = [problem.run(recipe=recipe) for problem in problems]
        assert len(played) >= 4
        for problem, got in zip(problems, results, strict=True):
            replay.forget()
            assert_all_same(got, problem.run(recipe=recipe))


@pytest.mark.gpu
@pytest.mark.parametrize(("recipe", "width"), [("fp8", 128), ("fp8", 40), ("bf16", 48)])
@pytest.mark.parametrize("name", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_replayed_layers_have_the_same_bits(name, recipe, width, device, played, graph_launches):
    layer = Layer.draw(300, 144, width, 5, 2, device)
    # A growing share of the slots has no expert.
    tables = [(layer.ids + shift).clamp(max=5) for shift in range(3)]
    with ng.backend(name):
        wanted = []
        for ids in tables:
            replay.forget()
            wanted.append([tensor.cpu() for tensor in layer._replace(ids=ids).run(recipe=recipe)])
        for step in range(15):
            got = [tensor.cpu() for tensor in layer._replace(ids=tables[step % 3]).run(recipe=recipe)]
            assert_all_same(got, wanted[step % 3])
    assert len(played) == 14 * {128: 5, 40: 4, 48: 3}[width]
    assert graph_launches


@pytest.mark.gpu
def test_replayed_casts_have_the_same_bits(device, played, dirty_memory):
    for seed in range(5):
        x, offs = gaussian(300, 160, device=device, seed=seed), torch.tensor([seed, 290], device=device).int()
        options = {"offs": offs, "swizzle": True, "decode_scale": 0.01 * (seed + 1)}
        got = ng.quantize(x, "nvfp4", **options)
        with ng.backend("reference"):
            assert_same_cast(got, ng.quantize(x, "nvfp4", **options))
    assert len(played) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "bf16"])
@pytest.mark.parametrize("name", ["triton", pytest.param("hopper", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("own_stream", [False, True])
def test_graphs_read_new_values_and_give_the_same_bits(own_stream, name, recipe, device, graph_launches):
    problems = [Problem.draw([size, 201 - size], 144, 80, device) for size in (0, 70, 128)]
    problems = [problem._replace(x=problem.x + shift) for shift, problem in enumerate(problems)]
    place = Problem.draw([1, 200], 144, 80, device)
    with ng.backend(name):
        wanted = [[tensor.cpu() for tensor in problem.run(recipe=recipe)] for problem in problems]
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            for step in range(12):
                for tensor, values in zip(place[:4], problems[step % 3][:4], strict=True):
                    tensor.detach().copy_(values)
                assert_all_same([tensor.cpu() for tensor in place.run(recipe=recipe)], wanted[step % 3])
    assert len(graph_launches) >= 8


@pytest.mark.gpu
def test_a_graph_passes_floats_and_can_be_dropped_during_a_capture(device, graph_launches):
    x = gaussian(3, 96, 160, device=device)
    wanted = ng.optim.newton_schulz(x).cpu()
    for _ in range(10):
        assert_all_same([ng.optim.newton_schulz(x).cpu()], [wanted])
    assert graph_launches
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        graph_launches.clear(), tape._placement.cache_clear()
        got = ng.optim.newton_schulz(x)
    captured.replay()
    assert_all_same([got.cpu()], [wanted])
