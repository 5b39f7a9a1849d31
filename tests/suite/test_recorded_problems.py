"""The references and solutions of 47 problems, against outputs recorded from ParallelKernelBench's."""

import functools

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.suite.judge import gloo, trees
from support import golden
from support.compare import assert_near, assert_same_bits
from support.ranks import Processes, own_device
from support.suite import read_recording
from support.workers import sharing

pytestmark = sharing("recorded")
# The recordings round in their own order. An independent float64 run is as far from them.
TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 2e-6, torch.complex64: 2e-6}
ROUNDED_ON_THE_WAY = {25: 0.02}


@pytest.fixture(scope="module")
def worlds_by_size():
    with Processes(2) as two, Processes(4) as four:
        yield {2: two.world(2, "kernels"), 4: four.world(4, "kernels")}


@functools.cache
def _set_up():
    gloo.install()
    return functools.cache(lambda ranks: dist.new_group(list(ranks)))


def replay(group, path, number, is_mended):
    """What the reference and the solution returned and left in their arguments, and what is right."""
    problem, ranks = ng.suite.problem(number), read_recording(path, _set_up())
    own, results = ranks[group.rank()], []
    for function in (problem.reference, problem.solution):
        arguments = _to_device(trees.clone(own["args"]))
        result = function(*arguments)
        outputs = result if type(result) is tuple else (result,)
        results.append((outputs, {index: arguments[index] for index in own["after"]}))
    outputs = MENDED[number](ranks, group.rank()) if is_mended else own["outputs"]
    return [dict(trees.leaves(each)) for each in (*results, (outputs, own["after"]), (own["outputs"],))]


def _to_device(tree):
    if type(tree) in (tuple, list):
        return type(tree)(map(_to_device, tree))
    return tree.to(own_device()) if isinstance(tree, torch.Tensor | torch.nn.Module) else tree


def rows_in_the_order_asked(ranks, rank):
    (ids, shard), (rows,) = ranks[rank]["args"], ranks[rank]["outputs"]
    return (rows[(ids // len(shard)).argsort(stable=True).argsort()],)


def attention_across_tokens(ranks, rank):
    _, _, w_o, _, heads, causal = ranks[rank]["args"]
    qkv = torch.cat([(each["args"][0] @ each["args"][1].T).double() for each in ranks], 1)
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
    own = (scores.softmax(-1) @ v).transpose(1, 2).chunk(len(ranks), 1)[rank]
    return ((own.flatten(2) @ w_o.double().T).to(w_o.dtype),)


def the_whole_field(ranks, rank):
    _, _, dim, norm, *_ = ranks[rank]["args"]
    spectrum = torch.cat([each["args"][0] for each in ranks], dim[0])
    return (torch.fft.irfft2(spectrum, None, dim, norm).chunk(len(ranks), -1)[rank],)


def ids_from_the_sender(ranks, rank):
    """A Gaussian's colour tells which rank sent it."""
    cameras, ids, *rest = ranks[rank]["outputs"]
    colors = [each["args"][4] for each in ranks]
    firsts = [sum(map(len, colors[:sender])) for sender in range(len(ranks))]
    mended = [
        next(
            first + local
            for first, own in zip(firsts, colors, strict=True)
            if (own[local : local + 1] == color).all(1).any()
        )
        for local, color in zip((ids - firsts[rank]).tolist(), rest[-1], strict=True)
    ]
    return cameras, torch.tensor(mended), *rest


def only_the_past(ranks, rank):
    _, _, _, h, bias, _, group_dim, _, is_zigzag = ranks[rank]["args"]
    assert is_zigzag
    halves = [[each["args"][index].double().chunk(2, 2) for each in ranks] for index in range(3)]
    x1, x2, v = (torch.cat([a for a, _ in x] + [b for _, b in reversed(x)], 2) for x in halves)
    u, taps = x2 * v, h.double().repeat_interleave(group_dim, 0)
    y = [(taps[:, : t + 1].flip(1) * u[..., : t + 1]).sum(2) for t in range(u.shape[2])]
    chunks = (x1 * (torch.stack(y, 2) + bias[:, None] * u)).chunk(2 * len(ranks), 2)
    return (torch.cat([chunks[rank], chunks[-1 - rank]], 2).mT.to(h.dtype),)


MENDED = {
    10: rows_in_the_order_asked,
    39: attention_across_tokens,
    60: the_whole_field,
    61: ids_from_the_sender,
    72: only_the_past,
}


@pytest.mark.parametrize("name", golden.names("problems_rest"))
def test_the_reference_and_the_solution_match_the_recording(name, worlds_by_size):
    number, world = int(name.partition("_")[0]), worlds_by_size[4 if name.endswith("__w4") else 2]
    is_mended = number in (10, 39, 61) or name.endswith(("__no_size", "__long_filter"))
    path = str(golden.path(f"problems_rest/{name}.npz"))
    answers = world.run(replay, [(path, number, is_mended)] * world.size)
    for *results, want, _ in answers:
        for got in results:
            assert list(got) == list(want)
            for key, value in want.items():
                check(got[key], value, ROUNDED_ON_THE_WAY.get(number))
    if is_mended:
        pairs = [(got[key], x) for got, *_, recording in answers for key, x in recording.items()]
        assert any(a.shape != b.shape or (a - b).double().norm() > 0.05 * b.double().norm() for a, b in pairs)


def check(got, want, tolerance):
    if not torch.is_tensor(want):
        assert got == want
    elif want.dtype not in TOLERANCES:
        assert_same_bits(got, want)
    else:
        assert got.dtype == want.dtype
        real = [torch.view_as_real(x) if x.is_complex() else x for x in (got, want)]
        assert_near(*real, tolerance or TOLERANCES[want.dtype])
