"""Every problem accepts its reference and our solution, and rejects the wrong answers."""

import pytest

from narrowgauge.suite.catalog import FAMILIES, own_files
from support.judging import expect, judge, together, write
from support.workers import sharing

pytestmark = together

NUMBERS = list(own_files())
each_problem = pytest.mark.parametrize("number", NUMBERS)
# Two ranks cannot show a grid's two axes, a ring's direction, or a stagger.
GRIDS_AND_RINGS = (22, 48, 54, 55, 56, 57, 58, 62, 65, 66, 70, 71, 72, 74, 77, 85, 87)
# They cut sizes by the ranks, or leave out exchanges when alone.
DEPEND_ON_THE_RANKS = (10, *range(27, 30), 35, 37, 40, 47, 48, *range(55, 63), 68, 70, 71, 72, 77, 79, 85, 87)
on_two_and_four_ranks = pytest.mark.parametrize(
    ("number", "ranks"),
    [
        pytest.param(
            number,
            ranks,
            marks=[
                sharing("judge", part=f"{ranks} ranks, part {number % 2}"),
                *[pytest.mark.gpu] * (ranks == 4 and number not in GRIDS_AND_RINGS),
            ],
        )
        for ranks in (2, 4)
        for number in NUMBERS
    ],
)
# With two ranks, each of 51's teams is one rank.
_LEAST_RANKS_THAT_MEET = {51: 4}

_EVERY_TENSOR = """
    from narrowgauge.suite.judge import trees

    def zeroed(tree):
        tree = trees.clone(tree)
        for x in trees.tensors(tree).values():
            x.detach().copy_(torch.zeros(x.shape))
        return tree
"""


def test_all_87_problems_are_there_and_each_has_one_family():
    assert NUMBERS == [*range(1, 88)] == sorted(number for each in FAMILIES.values() for number in each)


@on_two_and_four_ranks
def test_our_solution_passes_on_our_kernels(number, ranks):
    report = judge(number, ranks=ranks)
    expect(report, "passed")
    assert report["kernels"]
    assert not report["library_collectives"]
    assert report["wire"] == ("observed" if ranks >= _LEAST_RANKS_THAT_MEET.get(number, 2) else "unobserved")
    if number in (44, 52, 53):
        assert report["wire_limit"] / 1.4 < report["wire_bytes"] <= report["wire_limit"]


@on_two_and_four_ranks
def test_the_reference_passes_and_its_collectives_are_named(number, ranks, tmp_path):
    report = judge(number, write(tmp_path, "solution = reference", number), ranks=ranks)
    expect(report, "passed")
    assert report["library_collectives"]
    assert report["wire"] == "observed"
    assert not report["kernels"]


@pytest.mark.parametrize("number", DEPEND_ON_THE_RANKS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_our_solutions_pass_alone_and_on_an_odd_number_of_ranks(number, ranks):
    expect(judge(number, ranks=ranks), "passed")


@each_problem
def test_zeros_fail(number, tmp_path):
    source = _EVERY_TENSOR + "    solution = lambda *arguments: zeroed(reference(*arguments))"
    expect(judge(number, write(tmp_path, source, number)), "wrong_result", "call 1")


@each_problem
def test_the_first_result_again_fails(number, tmp_path):
    source = f"""
        from narrowgauge.suite.judge import trees

        results = []

        def solution(*arguments):
            # Any results that belong in the arguments are fresh.
            if not results or ng.suite.problem({number}).rules.in_place:
                results.append(trees.clone(reference(*arguments)))
            return trees.clone(results[0])
    """
    # Two draws may happen to give a lone number the same value, to within its tolerance.
    expect(judge(number, write(tmp_path, source, number), seed=0), "wrong_result", "call 2")


@pytest.mark.parametrize("number", sorted(NUMBERS, key=lambda number: number in _LEAST_RANKS_THAT_MEET))
def test_a_missing_rank_fails_on_the_others(number, tmp_path):
    """The last rank, which is the source in 3 and 5, gives its peers zeros. Its own result is right."""
    source = f"""{_EVERY_TENSOR}
    def solution(*arguments):
        lacking = list(trees.clone(arguments))
        right = reference(*arguments)
        if RANK == MISSING:
            # The graph of 64 stays, but for this rank's edges. The others lose their modules too.
            # Those of 28, 29 and 62 keep their routing and their filter.
            for index in {{28: [0], 29: [0], 62: [0], 64: [3]}}.get({number}, range(len(arguments))):
                is_kept = {number} != 64 and torch.is_tensor(x := arguments[index]) and x.dtype in KEPT
                lacking[index] = arguments[index] if is_kept else zeroed(arguments[index])
        wrong = reference(*lacking)
        return right if RANK == MISSING else wrong

    KEPT = (torch.int32, torch.int64)
    # In 4 and 6 only the last of two ranks receives anything, and the others here are causal.
    MISSING = 0 if {number} in (4, 6, 54, 56, 74, 75) else RANKS - 1
    """
    report = judge(number, write(tmp_path, source, number), ranks=_LEAST_RANKS_THAT_MEET.get(number, 2))
    expect(report, "wrong_result", "call 1")


_SKIPPED_ADAM = """
    def solution(*arguments):
        weights = [x.clone() for x in arguments[2:6]]
        for x in weights:
            dist.broadcast(x, 0)
        return *weights, *reference(*arguments)[4:]
"""
_WRONG = {
    "a constant": (
        range(1, 9),
        "solution = lambda *a: torch.full_like(reference(*a), RANKS * (RANKS + 1) / 2)",
    ),
    "the input": ([1, 8, 44, 86], "solution = lambda x, *_: x.clone()"),
    "swapped ranks": ([2, 8, 20], "solution = lambda *a: reference(*a).flip(0)"),
    "another dtype": ([1], "solution = lambda x: reference(x).float()"),
    "chunk 0 for all": (
        [7],
        "solution = lambda x: ng.suite.problem(1).reference(x)[: len(x) // RANKS]",
    ),
    "wrong scales": ([19], "solution = lambda *a: (lambda y, s: (y, s * 1.01))(*reference(*a))"),
    "top_k": ([24], "solution = lambda *a: torch.full_like(reference(*a), a[2])"),
    "no mask": ([24], "solution = lambda *a: reference(*a[:3])"),
    "counts off by one": (
        [26],
        "solution = lambda *a: (lambda n, *rest: (n + (n >= 100), *rest))(*reference(*a))",
    ),
    "indices off by one": (
        [64],
        "solution = lambda *a: (lambda *r: (*r[:3], r[3] + (r[3] == r[3].max())))(*reference(*a))",
    ),
    "experts confused between ranks": (
        [31],
        "solution = lambda x, w, b, *a: reference(x, w.flip(0), b.flip(0), *a)",
    ),
    "experts confused within a rank": (
        [50],
        "solution = lambda *a: reference(*a[:3], *(w.roll(1, 0) for w in a[3:6]), *a[6:])",
    ),
    "weights never updated": ([41, 42], _SKIPPED_ADAM),
    "not quantized": ([44], "solution = lambda x, _: ng.suite.problem(1).reference(x) / RANKS"),
    "not quantized, scattered": (
        [52],
        "solution = lambda x, h: (ng.suite.problem(7).reference(x) / RANKS, reference(x, h)[1])",
    ),
    "not quantized, gathered": (
        [53],
        "solution = lambda x, h: (ng.suite.problem(2).reference(x).flatten(), reference(x, h)[1])",
    ),
    "old weights": (
        [63],
        "solution = lambda H, e, *a: (reference(H, e * 0, *a)[0], *reference(H, e, *a)[1:])",
    ),
    "P over lambda": (
        [63],
        "solution = lambda *a: (lambda w, _, lam: (w, [p / a[4] for p in a[3]], lam))(*reference(*a))",
    ),
    "lambda left alone": (
        [63],
        "solution = lambda *a: (lambda w, P, lam: (w, P, torch.full_like(lam, a[4])))(*reference(*a))",
    ),
}


@pytest.mark.parametrize(
    ("number", "name"), [(number, name) for name, (numbers, _) in _WRONG.items() for number in numbers]
)
def test_what_parallelkernelbench_accepts_fails(number, name, tmp_path):
    expect(judge(number, write(tmp_path, _WRONG[name][1], number)), "wrong_result", "call 1")


@pytest.mark.parametrize("number", [44, 52, 53])
def test_the_right_values_at_full_width_fail(number, tmp_path):
    source = f"solution = ng.suite.problem({number}).rules.truth"
    if number != 44:
        source = f"""
            from narrowgauge.suite.problems._delayed_scaling import cast

            def solution(x, history):
                codes, scale, history = cast(x, history)
                values, scales = codes.bfloat16(), ng.comm.all_gather(scale)[:, None]
                if {number} == 53:
                    return (ng.comm.all_gather(values[None]) * scales).flatten().bfloat16(), history
                return (ng.comm.all_to_all(values).view(RANKS, -1) * scales).mean(0).bfloat16(), history
        """
    expect(judge(number, write(tmp_path, source, number)), "too_many_bytes")


def test_the_wire_limit_is_fair_to_broadcasts(tmp_path):
    source = """
        from narrowgauge.suite.problems._delayed_scaling import cast, pack, unpack

        def solution(x, history):
            codes, scale, history = cast(x, history)
            rows = pack(codes[None], scale).repeat(RANKS, 1)
            for rank, row in enumerate(rows):
                dist.broadcast(row, rank)
            return unpack(rows).flatten().to(x.dtype), history
    """
    expect(judge(53, write(tmp_path, source, 53)), "passed")


@pytest.mark.parametrize("number", [13, 16])
def test_sums_in_float32_pass(number, tmp_path):
    source = "solution = lambda a, b: reference(a.float(), b.float()).bfloat16()"
    expect(judge(number, write(tmp_path, source, number)), "passed")
