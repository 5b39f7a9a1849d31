import pytest
import torch
from torch.nn.functional import rms_norm

import narrowgauge as ng
from narrowgauge.comm.ops import locate
from support.collectives import call, call_and_differentiate, draw
from support.compare import assert_all_near
from support.ranks import worlds


@worlds(kernels=(2,), distributed=(2,), streams=(3, 8))
@pytest.mark.parametrize(
    ("shape", "op", "kernel"),
    [
        ((3, 15, 100), "avg", "portable_reduce_norm"),
        ((1, 20_000), "sum", "portable_reduce"),
        pytest.param((257, 7168), "sum", "portable_reduce_norm", marks=pytest.mark.gpu),
    ],
)
def test_results_and_gradients(world, shape, op, kernel):
    ranks = world.size
    shapes = {
        "x": (ranks * shape[0], *shape[1:]),
        "weight": shape[-1:],
        "bias": shape[-1:],
        "residual": shape,
    }
    columns = {name: draw(ranks, *size, seed=seed) for seed, (name, size) in enumerate(shapes.items())}
    inputs = [
        {name: column[rank].requires_grad_() for name, column in columns.items()} for rank in range(ranks)
    ]
    grads = [draw(2, *shape, seed=9 + rank) for rank in range(ranks)]
    pairs = list(zip(inputs, grads, strict=True))
    got = world.run(call_and_differentiate, pairs, name="reduce_scatter_rms_norm", eps=0.1, op=op)

    total = sum(x.double() for x in columns["x"]) / (ranks if op == "avg" else 1)
    sums = [
        part + own["bias"] + own["residual"] for part, own in zip(total.chunk(ranks), inputs, strict=True)
    ]
    want = [
        (rms_norm(summed, shape[-1:], weight.double(), 0.1), summed)
        for summed, weight in zip(sums, columns["weight"], strict=True)
    ]
    loss = sum((out[0] * grad[0] + out[1] * grad[1]).sum() for out, grad in zip(want, grads, strict=True))
    for results, own, wanted in zip(got, inputs, want, strict=True):
        gradients = torch.autograd.grad(loss, list(own.values()), retain_graph=True)
        assert_all_near(results, [*wanted, *gradients], 8e-3)
    assert world.launches[:1] == ([] if world.kind == "distributed" else [kernel])


@worlds(kernels=(2,), streams=(4,))
def test_a_symmetric_input(world):
    xs, weight = draw(world.size, 12, 48), draw(1, 48, seed=1)[0]
    got = world.run(call, [(x, weight) for x in xs], name="reduce_scatter_rms_norm", symmetric=True)
    for results, part in zip(got, sum(x.double() for x in xs).chunk(world.size), strict=True):
        assert_all_near(results, [rms_norm(part, [48], weight.double(), 1e-5), part], 4e-3)


def check_op_and_refusals(group, x):
    weight, norm = x[0].clone(), ng.fused.reduce_scatter_rms_norm
    arguments = (x.requires_grad_(), weight, None, None, 0.1, 0, "avg", *locate(group, x))
    torch.library.opcheck(torch.ops.narrowgauge.reduce_norm, arguments)
    with pytest.raises(ValueError, match=r"the 2 ranks divide M; got \(3, 8\)"):
        norm(x[:3], weight, group=group)
    with pytest.raises(ValueError, match=r"the results' shape, \(2, 8\); got \(4, 8\)"):
        norm(x, weight, residual=x, group=group)
    with pytest.raises(ValueError, match="op must be one of 'sum', 'avg'"):
        norm(x, weight, op="max", group=group)


@worlds(distributed=(2,))
def test_the_op_and_bad_arguments(world):
    world.run(check_op_and_refusals, [(x,) for x in draw(world.size, 4, 8)])
