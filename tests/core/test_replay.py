"""A replayed call launches what the call itself would."""

import itertools
import sys
import types

import pytest
import torch

import narrowgauge as ng
from narrowgauge.core import binding, launch, replay, tape
from support.compare import assert_all_same, assert_same_cast
from support.problems import Problem, gaussian

CPU = torch.device("cpu")


@pytest.fixture
def played(monkeypatch):
    tapes, play = [], tape.Tape.play
    monkeypatch.setattr(tape.Tape, "play", lambda self, *where: tapes.append(self) or play(self, *where))
    return tapes


@pytest.fixture
def sent(monkeypatch):
    """Stands in for a Hopper GPU, and gathers what its launcher is sent."""
    import narrowgauge.gemm.hopper
    import narrowgauge.gemm.symmetric.hopper
    import narrowgauge.quant.micro.hopper  # noqa: F401

    calls = []

    class Kernels(dict):
        def get(self, key):
            return types.SimpleNamespace(key=key)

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
    monkeypatch.setattr(binding, "bind", lambda *call: lambda: launch.run_compiled(*call))
    monkeypatch.setattr(tape, "allocate", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    monkeypatch.setattr(replay, "_can_launch_on", lambda tensor: True)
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


@pytest.mark.parametrize("recipe", ["fp8", "bf16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_replay_sends_the_same_launches_with_the_new_tensors(recipe, transposed, sent, played, monkeypatch):
    # With nothing freed, no address is used twice.
    alive, steps = [], []
    for owner, name in ((torch.Tensor, "new_empty"), (tape, "allocate")):
        allocate = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=allocate, **k: alive.append(f(*a, **k)) or alive[-1])
    for _ in range(4):
        alive.append(problem := Problem.draw([70, 131], 144, 80, CPU, transposed=transposed))
        sent.clear()
        results = problem.run(recipe=recipe)
        steps.append(
            (named(sent, [*problem[:4], *results]), [(t.shape, t.stride(), t.dtype) for t in results])
        )
    assert len(played) == 4
    assert steps[2] == steps[3] == steps[0]


def test_a_replayable_call_inside_another_is_on_the_outer_tape(sent, played):
    for _ in range(3):
        sent.clear()
        ng.optim.newton_schulz(torch.empty(64, 64))
        assert len(sent) == 3 + 5 * 3
    assert [len(tape.launches) for tape in played] == [3 + 5 * 3]


def test_a_launch_is_bound_again_only_for_other_addresses_or_another_stream(sent, monkeypatch):
    bound, result = [], torch.empty(2)
    monkeypatch.setattr(
        binding, "bind", lambda *call: bound.append(call[2:]) or (lambda: sent.append(call[2:]))
    )
    monkeypatch.setattr(tape, "allocate", lambda *_: result)

    @replay.replayable
    def function(x):
        launch.launch(x.device, launch.Launch(None, 1, (x, out := x.new_empty(2))))
        return [out]

    x, y = torch.empty(4), torch.empty(4)
    function(x), function(x), sent.clear()
    calls = [(0, x), (0, x), (0, y), (7, y), (0, x), (7, y)]
    for stream, source in calls:
        monkeypatch.setattr(launch, "current_stream", lambda gpu, stream=stream: stream)
        function(source)
    assert sent == [(stream, [source.data_ptr(), result.data_ptr()]) for stream, source in calls]
    assert len(bound) == 3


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
    assert (source - x.data_ptr(), second - first, third - first) == (12, 512 + 20, 512 + 1536)
    assert (len(kept), played[0].layouts[-1][0]) == (2, (2560,))


@pytest.mark.parametrize(
    "work",
    [
        lambda x, y: [x.new_empty(4).zero_()],
        lambda x, y: [x.new_empty(int(x[0]))],
        lambda x, y: [x.repeat(2)],
        lambda x, y: [x.new_empty(4)[:2]],
        lambda x, y: [x.new_empty(4)] * 2,
        lambda x, y: [x[:]],
        lambda x, y: [x.new_empty(2**28).new_empty(1)],
    ],
    ids=["a write", "a read", "a copy", "a part", "a result twice", "an input", "much scratch"],
)
def test_other_work_is_never_replayed(work, sent, played):
    function = replay.replayable(work)
    for _ in range(3):
        function(torch.ones(4), None)
    assert not played


def test_inputs_that_share_memory_are_not_recorded(sent, played):
    function = replay.replayable(lambda x, y: [x.new_empty(4)])
    for _ in range(3):
        function(*torch.ones(8).chunk(2))
    assert not played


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
def test_replayed_casts_have_the_same_bits(device, played, dirty_memory):
    for seed in range(5):
        x, offs = gaussian(300, 160, device=device, seed=seed), torch.tensor([seed, 290], device=device).int()
        options = {"offs": offs, "swizzle": True, "decode_scale": 0.01 * (seed + 1)}
        got = ng.quantize(x, "nvfp4", **options)
        with ng.backend("reference"):
            assert_same_cast(got, ng.quantize(x, "nvfp4", **options))
    assert len(played) >= 2
