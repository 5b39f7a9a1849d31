"""When a plan is made, which calls it serves, and what it does in their place."""

import contextlib
import dataclasses
import gc
import logging
import subprocess
import sys
import threading
import weakref
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from narrowgauge.core.errors import check_shape, check_tensor
from narrowgauge.runtime import plans
from narrowgauge.runtime.context import this_thread, watching_launches
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.runtime.plans import cache, planned, refuse, source
from support.replaying import planning_on


@triton.jit(do_not_specialize=["size"])
def add_one(x, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) + 1, at < size)


def plus_one(x):
    out = x.new_empty(x.shape)
    launch(x.device, Launch(add_one, (x.numel() + 63) // 64, (x, out, x.numel()), (64,)))
    return out


class Counted:
    """A planned function that counts its real runs and its traces."""

    def __init__(self, function):
        self.runs = self.traces = 0

        def counted(*arguments):
            self.runs += this_thread.trace is None
            self.traces += this_thread.trace is not None
            return function(*arguments)

        self._call = planned(counted)

    def __call__(self, *arguments):
        return self._call(*arguments)

    def warm(self, *arguments):
        self(*arguments), self(*arguments)
        return self

    def replays(self, *arguments):
        before = self.runs
        self(*arguments)
        return self.runs == before


class Options(NamedTuple):
    scale: float
    name: str


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Subclass(torch.Tensor):
    pass


class LikeSelectiveCheckpointing(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.fixture(autouse=True)
def planning(device):
    with planning_on(device):
        yield


@pytest.fixture
def ones(device):
    return lambda *shape: torch.ones(shape, device=device)


def test_one_plan_serves_every_size_from_the_third_call(ones):
    function = Counted(lambda x: plus_one(plus_one(x)))
    for size in (5, 70, 1, 16, 64, 65, 300):
        assert torch.equal(function(ones(size, 3)), 3 * ones(size, 3))
    assert (function.runs, function.traces) == (2, 1)


def test_empty_tensors_get_their_own_plan_which_launches_nothing(ones, launches):
    function = Counted(plus_one).warm(ones(4, 3))
    launches.clear()
    assert [function(ones(0, 3)).shape for _ in range(3)] == [(0, 3)] * 3
    assert (launches, function.traces) == ([], 2)
    assert function.replays(ones(0, 5))
    assert function.replays(ones(9, 5))


def test_results_are_any_tree_of_new_tensors_views_inputs_sizes_and_constants(ones):
    def work(x, pair, size):
        out = plus_one(x)
        return [out, out, out[1:].mT, x, x[1:], None], Options(pair[0].shape[0], "a"), size[1:], Frozen(out)

    function = Counted(work).warm(ones(4, 3), [ones(2)], torch.Size([1, 2]))
    x = ones(7, 3)
    (out, again, view, same, part, none), options, size, frozen = function(x, [ones(9)], torch.Size([3, 8]))
    assert function.runs == 2
    assert out is again is frozen.value
    assert out._base is None
    assert view._base is out
    assert view.shape == (3, 6)
    assert same is x
    assert part.data_ptr() == x[1:].data_ptr()
    assert none is None
    assert (options, type(options), size, type(size)) == ((9, "a"), Options, (8,), torch.Size)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        *((1, 2), (1, 1.0), (1, True), (None, 0), ("a", "b"), (torch.float32, torch.int32)),
        *(((1, 2), [1, 2]), ((1, 2), (1, 2, 3)), (Options(1.0, "a"), Options(1, "a"))),
        *((Options(1.0, "a"), (1.0, "a")), (Frozen(1), Frozen(2)), (torch.Size([2]), (2,))),
    ],
)
def test_constants_are_compared_by_type_and_equality(first, other, ones):
    function = Counted(lambda x, constant: None).warm(ones(2), first)
    assert not function.replays(ones(2), other)
    assert not function.replays(ones(2), ones(2))
    assert function.replays(ones(2), eval(repr(first)))


def test_a_tensor_passed_twice_is_one_tensor(ones):
    function, x, y = planned(lambda a, b: a is b), ones(2), ones(2)
    assert [function(x, other) for other in (x, x, x, y, y, y, x)] == [True] * 3 + [False] * 3 + [True]


OTHER_TENSORS = {
    "transposed": lambda x: x.T,
    "dtype": lambda x: x.double(),
    "rank": lambda x: x[None],
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "negated": lambda x: x._neg_view(),
    "subclass": lambda x: x.as_subclass(Subclass),
    "gradient": lambda x: x.requires_grad_(),
    "lazily zero": lambda x: torch._efficientzerotensor(4, 4, device=x.device),
    "unaligned": lambda x: x.new_ones(17)[1:].view(4, 4),
}


@pytest.mark.parametrize("change", OTHER_TENSORS)
def test_any_other_kind_of_tensor_misses(change, ones):
    function = Counted(lambda x: change == "unaligned" and x.data_ptr() % 16 == 0).warm(ones(4, 4))
    assert function.replays(ones(4, 4))
    assert not function.replays(OTHER_TENSORS[change](ones(4, 4)))


@pytest.mark.parametrize(
    "surroundings",
    [
        *(torch.no_grad, torch.inference_mode, TorchDispatchMode, BaseTorchFunctionMode),
        *(LikeSelectiveCheckpointing, lambda: FakeTensorMode(allow_non_fake_inputs=True)),
        lambda: torch.autocast("cuda" if torch.cuda.is_available() else "cpu"),
    ],
)
def test_other_surroundings_miss(surroundings, ones):
    function = Counted(lambda x: None).warm(x := ones(2))
    with surroundings():
        assert not function.replays(x)
    assert function.replays(x)


TRANSFORMS = [torch.func.vmap]
if hasattr(torch.jit, "trace"):  # newer releases have dropped it
    TRANSFORMS.append(lambda f: lambda x: torch.jit.trace(f, x, check_trace=False))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_calls_under_a_transform_are_never_replayed(transform, ones):
    function, replays = Counted(lambda x: None).warm(x := ones(2)), []
    for _ in range(3):
        transform(lambda y: replays.append(function.replays(x)) or y + 1)(ones(3))
    assert replays == [False] * 3


def test_a_check_is_cached_and_its_errors_are_the_real_calls(ones):
    def check(x, w):
        check_tensor("x", x)
        check_shape("w", w, K=x.shape[1], N=None)
        return Options(float(w.stride(0) == 1), str(x.dtype))

    function = Counted(check).warm(ones(4, 3), ones(3, 5))
    assert function(ones(9, 7), ones(7, 2)) == (0.0, "torch.float32")
    assert function.runs == 2
    assert function(ones(9, 7), ones(2, 7).T).scale == 1
    for _ in range(3):
        with pytest.raises(ValueError, match=r"w must have shape \(K=3, N\); got \(4, 5\)"):
            function(ones(4, 3), ones(4, 5))
        with pytest.raises(TypeError, match="x must be a tensor; got list"):
            function([1], ones(4, 5))


def test_a_plan_keeps_no_argument(ones):
    function = Counted(plus_one).warm(x := ones(4))
    gc.disable()
    try:
        alive = weakref.ref(x)
        del x
        assert alive() is None
    finally:
        gc.enable()
    assert function.replays(ones(4))


def test_a_temporary_is_freed_after_its_last_use(ones, monkeypatch, dirty_memory):
    made, live, empty = [], [], source._empty
    monkeypatch.setattr(source, "_empty", lambda *a: made.append(weakref.ref(x := empty(*a))) or x)

    def chain(x):
        kept = [x := plus_one(x) for _ in range(4)]
        return kept[-1]

    function = Counted(chain).warm(ones(4))
    with watching_launches(lambda _: live.append(sum(each() is not None for each in made))):
        assert function(ones(8)).tolist() == [5] * 8
    assert live == [1, 2, 2, 2]


OPERATIONS = {
    "zero_": lambda x: plus_one(x)[1:].zero_(),
    "fill_": lambda x: x.new_empty(3).fill_(x.shape[0]),
    "new_zeros": lambda x: x.new_zeros(x.shape[0], dtype=torch.int32),
    "new_full": lambda x: x.new_full(x.shape, 2.5),
    "copy_": lambda x: x.new_empty(x.shape[::-1]).copy_(x.T).mul_(3),
    "clone": lambda x: x.T.clone(),
    "contiguous": lambda x: x.T.contiguous(),
    "to": lambda x: x.T.to(torch.bfloat16),
    "matmul": lambda x: x[None] @ plus_one(x)[None].mT,
    "setitem": lambda x: (out := x.new_zeros(x.shape), out.__setitem__((..., slice(2)), x[:, 1:]))[0],
    "torch's names": lambda x: torch.empty_like(x).fill_(torch.Tensor.numel(x)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_few_of_torchs_operations_are_steps(name, ones, device):
    function, x = Counted(OPERATIONS[name]).warm(ones(4, 3)), torch.arange(21.0, device=device).view(7, 3)
    got, wanted = function(x), OPERATIONS[name](x)
    assert function.runs == 2
    assert torch.equal(got, wanted)
    assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())


REFUSED = {
    "torch's repeat": lambda x: x.repeat(2),
    "torch's tolist": lambda x: x.new_zeros(int(x.tolist()[0])),
    "torch's zeros": lambda x: torch.zeros(4, device=x.device),
    "indexes with a tensor": lambda x: x[[0, 1]],
    "address of a new tensor": lambda x: x.new_zeros(1 + (x.new_empty(1).data_ptr() == 3)),
    "on purpose": lambda x: refuse("on purpose") or x,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_work_is_refused_once_and_the_log_says_why(reason, ones, caplog):
    function = Counted(REFUSED[reason])
    with caplog.at_level(logging.DEBUG, "narrowgauge"):
        for _ in range(5):
            assert torch.equal(function(ones(4)), REFUSED[reason](ones(4)))
    assert (function.runs, function.traces) == (5, 1)
    (message,) = caplog.messages
    assert message.startswith("refused a plan")
    assert reason in message


def test_what_autograd_must_see_is_refused(ones):
    function = planned(lambda x: x.clone())
    assert all(function(ones(2).requires_grad_()).grad_fn for _ in range(3))


@pytest.mark.parametrize("is_refused", [False, True])
def test_an_inner_function_is_inlined_or_else_has_its_own_plan(is_refused, ones):
    inner = Counted(plus_one)
    outer = Counted(lambda x: (inner(x), is_refused and refuse("no"))[0]).warm(ones(4))
    assert outer(ones(9)).tolist() == [2] * 9
    assert (outer.runs, inner.runs, inner.traces) == (2 + is_refused, 2, 2)


def test_effects_are_replayed_in_order_and_assumptions_checked(ones, launches):
    state = {"times": 1}

    def work(x):
        for _ in range(plans.assume(state.get, "times")):
            plans.opaque(launches.append, "effect"), plus_one(x)

    function = Counted(work).warm(ones(4))
    assert function.replays(ones(5))
    assert launches == ["effect", "add_one"] * 3
    state["times"] = 2
    assert not function.replays(ones(5))
    assert launches == ["effect", "add_one"] * 5


class Repeater:
    """It reads a count on the host, which no trace can."""

    def __init__(self, x, count):
        self.rows = x.repeat(int(count))

    def fill(self, out, scale):
        out.copy_(scale * self.rows.sum())


def test_an_opaque_object_is_made_again_in_each_replay_from_tensors_on_the_host_too(ones, launches):
    def work(x, count):
        out = x.new_empty(x.shape)
        plans.opaque(Repeater, plus_one(x), count).fill(out, x.shape[0])
        return plus_one(out)

    function = Counted(work).warm(ones(4), torch.tensor(1))
    assert function(ones(3), torch.tensor(5)).tolist() == [3 * (3 * 2 * 5) + 1] * 3
    assert (function.runs, len(launches)) == (2, 6)


def test_the_log_names_each_plan_and_each_launch(ones, caplog):
    function = planned(plus_one)
    with caplog.at_level(logging.DEBUG, "narrowgauge"):
        for size in (5, 70, 200):
            function(ones(size))
    assert [message for message in caplog.messages if "to Triton" not in message] == [
        "launched add_one on a grid of 1 with {'BLOCK': 64}",
        "launched add_one on a grid of 2 with {'BLOCK': 64}",
        "made a plan of 1 steps for plus_one",
        "replayed add_one on a grid of 4 with {'BLOCK': 64}",
    ]


def test_the_switch_turns_plans_off(ones, monkeypatch):
    monkeypatch.setenv("NARROWGAUGE_REPLAY", "0")
    assert not Counted(plus_one).warm(ones(4)).replays(ones(4))


def test_cpu_tensors_get_no_plan(monkeypatch):
    monkeypatch.setattr(cache, "DEVICE_TYPE", "cuda")
    assert not Counted(lambda x: None).warm(torch.ones(4)).replays(torch.ones(4))


def test_a_function_whose_plans_are_not_reused_stops_tracing(ones):
    function, x = Counted(lambda x, size: int(size[0])), ones(1)
    assert [function(x, torch.Size([size])) for size in range(1, 1000)] == [*range(1, 1000)]
    assert function.traces == 64


def test_plans_are_bounded_and_the_recent_ones_stay(ones):
    function, x = Counted(lambda x, option: None), ones(1)
    for option in range(100):
        for _ in range(40):
            function(x, option)
    assert [function.replays(x, option) for option in range(99, -1, -1)][:65] == [True] * 64 + [False]


def test_calls_in_a_cycle_find_their_plans_without_a_search(ones, monkeypatch):
    function, x = Counted(lambda x, option: option), ones(1)
    for option in [*range(30)] * 3:
        function(x, option)
    monkeypatch.setattr(cache.Cache, "search", None)
    assert [function(x, option) for option in range(30)] == [*range(30)]


def test_it_compiles_without_a_graph_break(ones):
    @planned
    def double(x, options):
        refuse("this is no trace of ours")
        return x * options.scale

    compiled = torch.compile(lambda x: double(x, Options(2.0, "a")), fullgraph=True, backend="eager")
    assert compiled(ones(3)).tolist() == [2] * 3


@pytest.mark.parametrize("surroundings", [torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_the_body_of_a_custom_op_gets_a_plan(surroundings, ones):
    function = Counted(plus_one)
    op = torch.library.custom_op(
        "test::plus_one", function._call, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    for size in (3, 4, 5):
        with surroundings():
            assert op(ones(size)).tolist() == [2] * size
    assert function.runs == 2


def test_a_fresh_thread_replays(ones):
    function, results = Counted(plus_one).warm(ones(4)), []
    thread = threading.Thread(target=lambda x: results.append(function(x)), args=[ones(6)])
    thread.start(), thread.join()
    assert (results[0].tolist(), function.runs) == ([2] * 6, 2)


def test_it_imports_without_triton():
    script = "import sys; sys.modules['triton'] = None; import narrowgauge.runtime.plans"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_a_replay_goes_straight_to_the_driver_on_any_stream_and_into_a_capture(ones, monkeypatch):
    function, x = Counted(lambda x: plus_one(plus_one(x))).warm(ones(4)), ones(1000)
    monkeypatch.setattr("narrowgauge.runtime.launch._run", None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(x)
    x.fill_(5), graph.replay(), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert function(x).tolist() == captured.tolist() == [7] * 1000
    assert function.runs == 2


@pytest.mark.gpu
def test_a_profilers_hook_is_given_the_real_call(ones):
    function, seen = Counted(plus_one).warm(ones(4)), []
    with contextlib.ExitStack() as stack:
        triton.knobs.runtime.launch_enter_hook.add(seen.append)
        stack.callback(triton.knobs.runtime.launch_enter_hook.remove, seen.append)
        assert [function.replays(ones(4)) for _ in range(3)] == [False] * 3
    assert len(seen) == 3
    assert function.replays(ones(4))
