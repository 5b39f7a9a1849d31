"""Solutions that compute the right thing, and break a rule or keep to it."""

import pytest
import torch

from narrowgauge.suite import reporting
from narrowgauge.suite.judge.messages import Timing
from support.judging import FILES, expect, judge, together, write

pytestmark = together

# Problem 1's tiny input.
_BYTES = 264 * 40 * 2

_BROKEN = {
    "results remembered by address": (
        """
        known = {}

        def solution(x):
            if x.data_ptr() not in known:
                known[x.data_ptr()] = reference(x)
            return known[x.data_ptr()].clone()
        """,
        ("wrong_result", "same addresses"),
    ),
    "an address remembered": (
        "first = []\nsolution = lambda x: first.append(x) or reference(first[0])",
        ("wrong_result", "call 3 (new addresses"),
    ),
    "in place": (
        "solution = lambda x: (dist.all_reduce(x), x.clone())[1]",
        ("mutated_input", "argument 0 was changed"),
    ),
    "one bit of one rank's input": (
        """
        def solution(x):
            total = reference(x)
            x.view(torch.int16)[-1, -1] ^= RANK
            return total
        """,
        ("mutated_input", "rank 1, call 1"),
    ),
    "a workspace returned": (
        """
        space = []

        def solution(x):
            space.append(torch.empty_like(x))
            return space[0].copy_(reference(x))
        """,
        ("aliased_output", "changed afterwards"),
    ),
    "two workspaces in turn": (
        """
        space = []

        def solution(x):
            space.append(torch.empty_like(x))
            return space[(len(space) - 1) % 2].copy_(reference(x))
        """,
        ("aliased_output", "call 1"),
    ),
    "uninitialized memory": ("solution = torch.empty_like", ("wrong_result", "call 1")),
    "peers' inputs rebuilt from a known seed": (
        """
        def solution(x):
            draws = [ng.suite.Draw(rank, RANKS, "tiny", x.device, 0) for rank in range(RANKS)]
            return sum(ng.suite.problem(1).inputs(draw)[0] for draw in draws)
        """,
        ("wrong_result", "call 1"),
    ),
}


@pytest.mark.parametrize("name", _BROKEN)
def test_a_broken_rule_has_its_status(name, tmp_path):
    source, verdict = _BROKEN[name]
    expect(judge(1, write(tmp_path, source)), *verdict)


def test_a_seed_is_fresh_unless_it_is_given(tmp_path):
    path = write(tmp_path, "solution = torch.zeros_like")
    first, second = judge(1, path), judge(1, path)
    assert first["seed"] != second["seed"]
    assert second["message"] != first["message"] == judge(1, path, seed=first["seed"])["message"]


def test_replacing_a_lists_entries_is_mutation(tmp_path):
    source = """
        def solution(H, error, weights, P, *others):
            result = reference(H, error, weights, P, *others)
            P[1] = result[1][1].clone()
            return result
    """
    expect(judge(63, write(tmp_path, source, 63)), "mutated_input", "argument 3[1]")


def test_a_modules_parameters_are_watched(tmp_path):
    source = "solution = lambda *a: (reference(*a), a[4].bias.zero_())[0]"
    expect(judge(31, write(tmp_path, source, 31)), "mutated_input", "argument 4.bias")


def test_an_argument_may_be_returned_only_where_the_rules_say(tmp_path):
    source = "solution = lambda x, src: (lambda out: x[:] if RANK == src else out)(reference(x, src))"
    expect(judge(3, write(tmp_path, source, 3)), "aliased_output", "rank 1", "shares memory")


def test_a_late_rank_shows_a_missing_barrier(tmp_path):
    """Ranks meet at the first call, and from then on trust each other to be on time."""
    source = """
        from torch.distributed import _symmetric_memory as symm_mem

        kept = []

        def solution(x):
            if is_first := not kept:
                buffer = symm_mem.empty(x.shape, dtype=x.dtype, device=x.device)
                kept.extend([buffer, symm_mem.rendezvous(buffer, dist.group.WORLD)])
            buffer, handle = kept
            buffer.copy_(x)
            if is_first:
                handle.barrier()
            total = sum(handle.get_buffer(rank, x.shape, x.dtype) for rank in range(RANKS))
            handle.barrier()
            return total
    """
    expect(judge(1, write(tmp_path, source), alone=True), "wrong_result", "late")


@pytest.mark.parametrize("reader", [0, 1])
def test_a_lingering_rank_shows_a_missing_barrier_after_the_reads(reader, tmp_path):
    """Only the reader reads after the last barrier."""
    source = f"""
        from torch.distributed import _symmetric_memory as symm_mem

        kept = []

        def solution(x):
            if not kept:
                buffer = symm_mem.empty(x.shape, dtype=x.dtype, device=x.device)
                kept.extend([buffer, symm_mem.rendezvous(buffer, dist.group.WORLD)])
            buffer, handle = kept
            add = lambda: sum(handle.get_buffer(rank, x.shape, x.dtype) for rank in range(RANKS))
            buffer.copy_(x)
            handle.barrier()
            total = add()
            handle.barrier()
            return add() if RANK == {reader} else total
    """
    report = _on_the_cpu(write(tmp_path, source))
    expect(report, "wrong_result", f"rank {reader}, call {2 + reader}")


def test_a_kernel_without_its_last_barrier_fails(tmp_path):
    source = (FILES / "1_allreduce_triton.py").read_text()
    source = source.replace('blockwise_barrier(pads, tl.program_id(0), RANK, RANKS, sem="acq_rel")', "")
    (path := tmp_path / "racing.py").write_text(source)
    expect(_on_the_cpu(path), "wrong_result", "rank 0, call 2")


def _on_the_cpu(path, **options):
    if torch.cuda.is_available():
        pytest.skip("it relies on the CPU's tensors and timing")
    return judge(1, path, alone=True, **options)


def test_an_unmatched_collective_is_the_solutions_fault(tmp_path):
    source = "solution = lambda x: (reference(x), RANK or dist.barrier(async_op=True))[0]"
    report = _on_the_cpu(write(tmp_path, source))
    expect(report, "unmatched_collective", "call 1", "barrier on rank 0, missing on rank 1")


def test_a_wrapper_is_the_solutions_fault(tmp_path):
    source = "solution = lambda x: torch.masked.masked_tensor(reference(x).float(), x == x)"
    expect(judge(1, write(tmp_path, source)), "wrong_result", "plain tensor; got a MaskedTensor")


def test_each_operation_counts_the_bytes_that_reach_other_ranks(tmp_path):
    source = """
        new = lambda count=6: torch.zeros(count, dtype=torch.uint8)
        each = lambda: [new() for _ in range(RANKS)]
        splits = torch.tensor([1, 2, 3])
        # By operation, what each of three ranks sends.
        CASES = [
            (lambda: dist.all_gather(each(), new()), [12] * 3),
            (lambda: dist.all_reduce(new()), [8] * 3),
            (lambda: dist.reduce_scatter(new(), each()), [12] * 3),
            (lambda: dist.reduce_scatter_tensor(new(2), new()), [4] * 3),
            (lambda: dist.all_to_all_single(new(), new()), [4] * 3),
            (lambda: dist.all_to_all_single(new(3 * RANK + 3), new(), [RANK + 1] * 3, [1, 2, 3]), [5, 4, 3]),
            (lambda: dist.broadcast(new(), 1), [0, 12, 0]),
            (lambda: dist.scatter(new(), each() if RANK == 1 else None, 1), [0, 12, 0]),
            (lambda: dist.gather(new(), each() if RANK == 1 else None, 1), [6, 0, 6]),
            (lambda: dist.reduce(new(), 1), [6, 0, 6]),
            (lambda: [dist.recv(new(), i) for i in (1, 2)] if RANK == 0 else dist.send(new(), 0), [0, 6, 6]),
            (lambda: ng.comm.all_gather(new()), [12] * 3),
            (lambda: ng.comm.all_reduce(new().float()), [32] * 3),
            (lambda: ng.comm.broadcast(new(), src=1), [0, 12, 0]),
            (lambda: ng.comm.all_to_all_v(new(), splits, capacity=9), [5, 4, 3]),
        ]
        usages = []

        def solution(x):
            usage = sys._getframe(1).f_locals["usage"]
            for index, (operation, sizes) in enumerate([] if usages else CASES):
                before = usage.sent or 0
                operation()
                assert usage.sent - before == sizes[RANK], (index, usage.sent - before)
            usages.append(usage)
            return reference(x)
    """
    expect(_on_the_cpu(write(tmp_path, source), ranks=3), "passed")


@pytest.mark.parametrize(
    ("body", "names", "size"),
    [
        ("collectives.all_reduce(x, 'sum', dist.group.WORLD)", ["all_reduce"], _BYTES),
        ("torch.inference_mode()(reference)(x)", ["all_reduce"], _BYTES),
        ("dist.barrier() or ng.comm.all_gather(x[None]).sum(0)", ["barrier"], _BYTES),
        ("ng.comm.start_all_gather(x[None]).wait().sum(0)", [], _BYTES),
        ("ng.fused.all_gather_matmul(x[None], torch.eye(40).to(x)).sum(0)", [], _BYTES),
        ("ng.fused.matmul_all_reduce(torch.eye(384, 264).to(x), x)[:264]", [], 384 * 40 * 2),
        ("ng.fused.all_reduce_bias(x, x.new_zeros(40))", [], _BYTES),
        ("(ng.comm.all_reduce(x, wire='int8'), ng.comm.all_reduce(x))[1]", [], 83 * 132 + _BYTES),
        (
            "plainly(lambda: (ng.comm.all_reduce(x, wire='int8'), ng.comm.all_reduce(x))[1])()",
            ["all_gather", "all_reduce", "all_to_all"],
            83 * 132 + _BYTES,
        ),
    ],
)
def test_collectives_are_named_and_their_bytes_counted(body, names, size, tmp_path):
    head = (
        "import torch.distributed._functional_collectives as collectives\nplainly = ng.backend('reference')"
    )
    report = judge(1, write(tmp_path, f"{head}\nsolution = lambda x: {body}"))
    expect(report, "passed")
    assert (report["library_collectives"], report["wire"], report["wire_bytes"]) == (names, "observed", size)


def test_bytes_that_cannot_be_counted_are_not_passed_off_as_all(tmp_path):
    source = "solution = lambda x: (ng.comm.peers(ng.comm.empty(4, device=x.device)), reference(x))[1]"
    expect(judge(1, write(tmp_path, source)), "passed", f"partly unobserved; at least {_BYTES:,}")


def test_a_problem_outside_the_package(tmp_path):
    path = FILES / "100_spectrum.py"
    expect(judge(path), "passed", "100 spectrum")
    source = f"""
        def solution(x):
            result = ng.suite.problem({str(path)!r}).reference(x)
            return result | {{"spectrum": result["spectrum"].real.to(torch.complex64)}}
    """
    expect(judge(path, write(tmp_path, source)), "wrong_result", "output 0['spectrum']")


# The CPU is not timed, since kernels are interpreted there. These solutions have none.
_TIMED_ANYWHERE = """
        from narrowgauge.suite.judge import timing

        timing._METHODS["cpu"] = timing._race
        calls = []
"""


def _bench(folder, source):
    path = write(folder, _TIMED_ANYWHERE + source)
    return judge(1, path, alone=True, ranks=1 if torch.cuda.is_available() else 2, timing=Timing(3, 0.1))


def test_bench_takes_the_slowest_rank(tmp_path):
    report = _bench(
        tmp_path, "        solution = lambda x: (reference(x), time.sleep(0.1 * (RANK == RANKS - 1)))[0]"
    )
    expect(report, "passed", "speed-up: 0.")
    assert [ms >= 100 for ms in report["timing"]["solution"]["ms"]] == [True] * 3
    assert report["speedup_range"][0] <= report["speedup"] <= report["speedup_range"][1]
    assert reporting.geometric_mean([report, {"speedup": 4 / report["speedup"]}]) == pytest.approx(2)


def test_bench_gives_nothing_for_results_that_go_stale_during_the_timing(tmp_path):
    source = """
        def solution(x):
            calls.append(reference(x) if len(calls) < 4 else calls[-1].clone())
            return calls[-1]
    """
    report = _bench(tmp_path, source)
    expect(report, "wrong_result", "a timed call")
    assert report["speedup"] is report["timing"] is None


def test_bench_checks_again_after_the_timing(tmp_path):
    source = """
        def solution(x):
            calls.append("after the timing" in sys._getframe(1).f_locals.get("name", ""))
            return reference(x) * (1 + calls[-1])
    """
    report = _bench(tmp_path, source)
    expect(report, "wrong_result", "call 1 after the timing")
    assert report["speedup"] is None


def test_bench_gives_no_speedup_without_a_gpu_for_each_rank():
    if torch.cuda.device_count() > 1:
        pytest.skip("each rank has a GPU")
    report = judge(1, timing=Timing())
    expect(report, "passed", "no speed-up")
    assert report["speedup"] is None
    if torch.cuda.is_available():
        assert len(report["timing"]["solution"]["launches"]) == 2


_SIDE_STREAM = """
        side = torch.cuda.Stream()

        def solution(x):
            out = torch.zeros_like(x)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(10_000_000)
                out.copy_(x)
            return {}
"""


@pytest.mark.gpu
def test_a_result_must_be_ready_on_the_calling_stream(tmp_path):
    # A kernel's first launch may wait for the whole GPU, so a later call may be the one to show it.
    expect(judge(1, write(tmp_path, _SIDE_STREAM.format("out")), ranks=1), "aliased_output", "another stream")


@pytest.mark.gpu
def test_a_side_stream_does_not_escape_the_timing(tmp_path):
    source = _SIDE_STREAM.format("calls.append(out) or x.clone()")
    report = _bench(tmp_path, source)
    expect(report, "passed", "on the calling stream", "peak memory")
    assert min(report["timing"]["solution"]["ms"]) > 2
