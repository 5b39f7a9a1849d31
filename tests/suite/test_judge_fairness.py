"""Right answers pass where gloo stands in for NCCL, and by ParallelKernelBench's conventions on request."""

import contextlib
from unittest import mock

import pytest
import torch

import narrowgauge as ng
from narrowgauge.comm import traffic
from narrowgauge.suite import catalog
from narrowgauge.suite.judge import host_reads, trees
from narrowgauge.suite.judge.client import Judge
from narrowgauge.suite.judge.usage import Usage
from support.judging import expect, judge, together, write

pytestmark = together

RIGHT_ON_NCCL = {
    "a stacked gather": (
        2,
        "all_gather",
        """
        from torch.distributed import all_gather_into_tensor

        def solution(x):
            all_gather_into_tensor(out := x.new_empty(RANKS, *x.shape), x)
            return out
    """,
    ),
    "a stacked reduce-scatter": (
        7,
        "reduce_scatter",
        """
        def solution(x):
            parts = x.unflatten(0, (RANKS, -1))
            dist.reduce_scatter_tensor(out := torch.empty_like(parts[0]), parts)
            return out
    """,
    ),
    "an all-to-all of lists": (
        33,
        "all_to_all",
        """
        def solution(x, scatter_dim, gather_dim, group):
            parts = [part.contiguous() for part in x.chunk(RANKS, scatter_dim)]
            dist.all_to_all(arrived := [*map(torch.empty_like, parts)], parts, async_op=True).wait()
            return torch.cat(arrived, gather_dim)
    """,
    ),
    "a gather of unequal sizes": (
        35,
        "all_gather",
        """
        def solution(x, dim, group):
            shapes = x.new_empty(RANKS, x.dim(), dtype=torch.int64)
            dist.all_gather_into_tensor(shapes, shapes.new_tensor(x.shape))
            dist.all_gather(parts := [x.new_empty(shape) for shape in shapes.tolist()], x, group)
            return torch.cat(parts, dim)
    """,
    ),
    "a reduce, which leaves the others' tensors alone": (
        4,
        "reduce",
        """
        def solution(x, dst):
            dist.reduce(out := x.clone(), dst)
            return out
    """,
    ),
    "sends and receives": (
        1,
        "recv, send",
        """
        def solution(x):
            other = torch.empty_like(x)
            both = [dist.P2POp(dist.isend, x, 1 - RANK), dist.P2POp(dist.irecv, other, 1 - RANK)]
            for work in dist.batch_isend_irecv(both):
                work.wait()
                work.wait()
            return x + other
    """,
    ),
}


@pytest.mark.parametrize("name", RIGHT_ON_NCCL)
def test_what_gloo_lacks_is_supplied_and_keeps_its_name(name, tmp_path):
    number, collectives, source = RIGHT_ON_NCCL[name]
    expect(judge(number, write(tmp_path, source, number)), "passed", f"library collectives: {collectives}\n")


# x is four elements of RANK + 1, and `parts` has two and three zeros.
AS_ON_NCCL = {
    "a future": """
        dist.all_gather(parts, x[: 2 + RANK], async_op=True).get_future().wait()
        assert parts[1].tolist() == [2, 2, 2]
    """,
    "polling": """
        works = dist.isend(x[:2], 1 - RANK), dist.irecv(parts[0], 1 - RANK)
        while not all(work.is_completed() for work in works):
            pass
        assert parts[0].tolist() == [2 - RANK] * 2
    """,
    "a send that nobody waits for": """
        dist.isend(x[:2], 1 - RANK)
        dist.recv(parts[0], 1 - RANK)
        assert parts[0].tolist() == [2 - RANK] * 2
    """,
    "one wait for a batch, with a send to oneself": """
        sends = [dist.P2POp(dist.isend, x[: 2 + RANK], peer) for peer in (0, 1)]
        receives = [dist.P2POp(dist.irecv, parts[peer], peer) for peer in (0, 1)]
        dist.batch_isend_irecv(sends + receives)[0].wait()
        assert torch.cat(parts).tolist() == [1, 1, 2, 2, 2]
    """,
    "FP8": """
        a, b, c, d = (x.to(torch.float8_e4m3fn) for _ in range(4))
        dist.all_to_all_single(a, b)
        dist.broadcast(b, 1)
        dist.gather(d, None if RANK else [c.clone(), c], 0)
        dist.scatter(d, None if RANK else [a, a], 0)
        assert a.float().tolist() == d.float().tolist() == [1, 1, 2, 2]
        assert b.float().tolist() == c.float().tolist() == [2] * 4
    """,
    "one element of a column": """
        dist.all_gather_into_tensor(parts[0], x[None, :][:, 0])
        assert parts[0].tolist() == [1, 2]
    """,
    "mixed dtypes are refused": """
        for call in (dist.all_gather, lambda targets, x: dist.all_to_all(targets, [x, x])):
            try:
                call([each.int() for each in parts], x[: 2 + RANK])
            except ValueError:
                continue
            raise AssertionError(call)
    """,
    "functional collectives": """
        import torch.distributed._functional_collectives as functional

        group = dist.group.WORLD
        both = functional.all_gather_into_tensor_coalesced([x[:1], x[None, ::2].bfloat16()], group)
        assert [each.tolist() for each in map(functional.wait_tensor, both)] == [[1, 2], [[1, 1], [2, 2]]]
        assert functional.wait_tensor(functional.reduce_scatter_tensor(x, "sum", 0, group)).tolist() == [3, 3]
        assert functional.wait_tensor(functional.all_reduce(x, "sum", group)).tolist() == [3] * 4
    """,
    "torch.compile": """
        @torch.compile(fullgraph=True, backend="eager")
        def gather(x):
            dist.all_gather(both := [x.new_empty(4), x.new_empty(4)], x)
            return torch.cat(both)

        assert gather(x).tolist() == [1] * 4 + [2] * 4
    """,
}


@pytest.mark.parametrize("name", AS_ON_NCCL)
def test_the_stand_ins_behave_as_nccl_does(name, tmp_path):
    source = f"""
    def solution(values):
        x = values.new_full((4,), RANK + 1, dtype=torch.float32)
        parts = [x.new_zeros(2), x.new_zeros(3)]
        {AS_ON_NCCL[name]}
        return reference(values)
    """
    expect(judge(1, write(tmp_path, source), timeout=60), "passed")


def test_an_unequal_gathers_padding_is_not_counted(tmp_path):
    source = """
        def solution(x):
            parts = [x.new_zeros(size, dtype=torch.uint8) for size in (10, 1000)]
            dist.all_gather(parts, parts[RANK].clone())
            return reference(x)
    """
    plain, report = (judge(1, write(tmp_path, each)) for each in ("solution = reference", source))
    assert report["wire_bytes"] - plain["wire_bytes"] == 505


def test_nothing_is_measured_while_a_graph_is_captured():
    send = traffic.counted(mock.Mock(side_effect=AssertionError))(lambda: "sent")
    capturing = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with traffic.metering(meter := traffic.Meter()), mock.patch.multiple(torch.cuda, **capturing):
        assert send() == "sent"
    assert meter == traffic.Meter(sent=None, is_partial=True)


BREAKS_A_STRICTER_RULE = {
    "aliased_output": """
        kept = []

        def solution(x):
            kept[:] = kept or [torch.empty_like(x)]
            return kept[0].copy_(reference(x))
    """,
    "mutated_input": """
        def solution(x):
            dist.all_reduce(x)
            return x.clone()
    """,
}


@pytest.mark.parametrize("status", BREAKS_A_STRICTER_RULE)
def test_a_stricter_rule_says_that_it_is_one_and_can_be_waived(status, tmp_path):
    path = write(tmp_path, BREAKS_A_STRICTER_RULE[status])
    expect(judge(1, path), status, "Only this rule failed", "--lenient")
    expect(report := judge(1, path, lenient=True), "passed", f"waived, {status}: rank 0", "tiny, lenient")
    assert list(report["waived"]) == [status]


def test_a_wrong_result_is_never_waived(tmp_path):
    path = write(tmp_path, "solution = lambda x: x.mul_(2)")
    assert "Only this rule" not in judge(1, path)["detail"]
    expect(judge(1, path, lenient=True), "wrong_result")


# The lengths of 70's jagged rows are its data.
@pytest.mark.parametrize("number", [number for number in catalog.own_files() if number != 70])
def test_lenient_sizes_are_whole_vectors_of_16_bytes(number, tmp_path):
    source = """
        from narrowgauge.suite.judge import trees

        def solution(*arguments):
            for name, x in trees.tensors(arguments).items():
                if x.is_floating_point() and not x.is_sparse and x.dim() and x.shape[-1] > 16:
                    assert x.shape[-1] * x.itemsize % 16 == 0, (name, x.shape)
            return reference(*arguments)
    """
    expect(judge(number, write(tmp_path, source, number), lenient=True), "passed")


@pytest.mark.parametrize(
    ("read", "words"),
    [
        ("int(x.sum())", "item"),
        ("x.sum((1, 2)).tolist()", "tolist"),
        ("x.cpu()", "cpu"),
        ("x[x > 0]", "index"),
        ("x.nonzero()", "nonzero"),
        ("x[: x.sum().long()]", "item"),
        ("x.sum((1, 2)).long().bincount()", "bincount"),
    ],
)
@pytest.mark.parametrize("number", [26, 49])
def test_nothing_may_reach_the_host(number, read, words, tmp_path):
    source = f"""
        def solution(*arguments):
            x = arguments[0].abs()[None] if {number} == 49 else arguments[0]
            {read}
            return reference(*arguments)
    """
    expect(judge(number, write(tmp_path, source, number)), "reached_host", f"but {words} brings")


def test_what_only_seems_to_reach_the_host_passes(tmp_path):
    source = """
        def solution(mask, *others):
            ids = mask.argmax(0)[0]
            rows = torch.nn.functional.one_hot(ids, len(mask))[ids]
            rows.repeat_interleave(ids * 0 + 1, 0, output_size=len(ids))
            return reference(mask, *others)
    """
    expect(judge(26, write(tmp_path, source, 26)), "passed")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("code", "device", "reads"),
    [
        ("bool(x[0])", "cpu", ["item"]),
        ("torch.where(x > 0)", "cpu", ["nonzero"]),
        ("torch.nn.functional.one_hot(x, -1)", "cpu", ["item"]),
        ("torch.nn.functional.one_hot(x, num_classes=2)", "cpu", []),
        ("x[x > 0] = x + 1", "cpu", ["index_put_"]),
        ("x[x > 0] = 0", "cpu", []),
        ("torch.tensor([x[0], x[1]])", "cpu", ["a list of tensors"]),
        ("torch.empty_like(x, device='cpu')", "meta", []),
        ("torch.compile(lambda x: x + 1, fullgraph=True, backend='eager')(x)", "cpu", []),
    ],
)
def test_what_counts_as_reaching_the_host(code, device, reads, mode):
    # These folders have the names of some whose reads are excused.
    program = compile(code, "/narrowgauge/triton/runtime/mine.py", "exec")
    with host_reads.watching(torch.device(device), usage := Usage()), mode():
        exec(program, {"torch": torch, "x": torch.ones(4, dtype=torch.int64, device=device)})
    assert usage.host_reads[:1] == reads


def test_results_in_an_argument_that_is_not_there_are_the_problems_fault(tmp_path):
    (path := tmp_path / "100_lost.py").write_text(
        "import narrowgauge as ng\n"
        "RULES = ng.suite.Rules(in_place=(1,))\n"
        "reference = solution = lambda x: None\n"
        "inputs = lambda draw: (draw.normal(4),)\n"
    )
    expect(judge(path), "bad_problem", "`in_place` must count among 1 arguments, from 0; got (1,)")


@pytest.mark.parametrize("number", [21, 22])
def test_the_right_norm_without_clipping_fails(number, tmp_path):
    source = """
        from narrowgauge.suite.judge import trees

        solution = lambda *arguments: reference(*trees.clone(arguments))
    """
    expect(judge(number, write(tmp_path, source, number)), "wrong_result", "argument 0[1] is off")


@pytest.mark.parametrize(
    ("number", "change", "words"),
    [
        (25, "(r[0], r[0], *r[2:])", "output 1 must be None"),
        (28, "(*r[:3], r[3][::-1][:1])", "output 3 must be a sequence of 2"),
        (59, "r.conj().resolve_conj()", "output 0 is off"),
        (67, "(r[0][1:], r[1][1:])", "output 0 must have shape"),
        (70, "{key: x for key, x in r.items() if key != 'stride'}", "output 0 must be a dict with the keys"),
    ],
)
def test_each_kind_of_value_is_compared(number, change, words, tmp_path):
    source = f"solution = lambda *a: (lambda r: {change})(reference(*a))"
    expect(judge(number, write(tmp_path, source, number)), "wrong_result", words)


def test_arguments_whose_shapes_vary_keep_the_addresses_that_they_can():
    old, new = ((torch.ones(3), [1, size], torch.ones(size)) for size in (4, 5))
    fitted = trees.fit(old, new)
    assert fitted[0] is old[0]
    assert trees.layout(fitted) == trees.layout(new)
    assert not trees.overlap(fitted[2], new[2])


def test_expert_parallelisms_bytes_are_counted(tmp_path):
    source = """
        def solution(x):
            tokens = x.new_ones(8, 256)
            ids = torch.tensor([[0, 1], [2, 3], [1, 2], [-1, -1]] * 2, device=x.device)
            weights = tokens[:, :2].float()
            sent = ng.moe.dispatch(tokens, ids, weights, 4, group=dist.group.WORLD, wire=None, capacity=32)
            ng.moe.combine(sent.rows, sent)
            return reference(x)
    """
    plain, report = (judge(1, write(tmp_path, each)) for each in ("solution = reference", source))
    expect(report, "passed")
    assert report["wire"] == "observed"
    # Four tokens go and come back, six routing weights go, and each of four experts has a count.
    assert report["wire_bytes"] - plain["wire_bytes"] == 2 * 4 * 512 + 6 * 4 + 4 * 4


def test_ranks_that_a_problem_cannot_use_are_refused_before_any_process_starts():
    with Judge() as own, mock.patch("subprocess.Popen", side_effect=AssertionError):
        outcome = own.run(own.task(catalog.find(31).path, ranks=3))
    assert outcome.status == "refused_ranks"
    assert outcome.fault.message.endswith("It can on 1, 2, 4, 8")
    assert ng.suite.problem(31).rules.refuse_ranks(3) in outcome.fault.message
