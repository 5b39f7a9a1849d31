import pytest
import torch
from torch.nn.functional import rms_norm

from support.collectives import call, call_and_differentiate, draw
from support.compare import assert_all_near
from support.ranks import worlds


def draw_inputs(ranks, shape, residual_dtype=torch.bfloat16):
    """Every input differs by rank."""
    columns = {
        "x": draw(ranks, *shape),
        "weight": draw(ranks, shape[-1], seed=1),
        "bias": draw(ranks, shape[-1], seed=2),
        "residual": draw(ranks, *shape, dtype=residual_dtype, seed=3),
    }
    return [
        {name: column[rank].requires_grad_() for name, column in columns.items()} for rank in range(ranks)
    ]


def exact(inputs):
    total = sum(own["x"].double() for own in inputs)
    sums = [total + own["bias"] + own["residual"] for own in inputs]
    return [
        (rms_norm(summed, summed.shape[-1:], own["weight"].double(), 0.1), summed)
        for summed, own in zip(sums, inputs, strict=True)
    ]


@worlds(kernels=(3,), distributed=(3,), streams=(3, 8))
@pytest.mark.parametrize(
    ("shape", "residual_dtype", "kernel"),
    [
        ((2, 5, 100), torch.float32, "portable_reduce_norm"),
        ((49, 7168), torch.bfloat16, "portable_reduce_norm"),
        ((1, 20_000), torch.bfloat16, "portable_reduce"),
        ((0, 100), torch.float32, "portable_reduce_norm"),
    ],
)
def test_results_and_gradients(world, shape, residual_dtype, kernel):
    inputs = draw_inputs(world.size, shape, residual_dtype)
    grads = list(
        zip(
            draw(world.size, *shape, seed=4),
            draw(world.size, *shape, dtype=residual_dtype, seed=5),
            strict=True,
        )
    )
    got = world.run(
        call_and_differentiate, list(zip(inputs, grads, strict=True)), name="all_reduce_rms_norm", eps=0.1
    )
    want = exact(inputs)
    loss = sum(
        (out * grad).sum()
        for pairs in zip(want, grads, strict=True)
        for out, grad in zip(*pairs, strict=True)
    )
    for results, own, wanted in zip(got, inputs, want, strict=True):
        assert_all_near(
            results, [*wanted, *torch.autograd.grad(loss, list(own.values()), retain_graph=True)], 8e-3
        )
        assert (results[0].dtype, results[1].dtype) == (torch.bfloat16, residual_dtype)
    assert world.launches[:1] == ([] if world.kind == "distributed" else [kernel])


@worlds(kernels=(2,), distributed=(2,), streams=(4,))
def test_a_bias_alone_and_a_norm_alone(world):
    xs, vectors = draw(world.size, 300, 48), draw(world.size, 48, seed=1)
    total, inputs = sum(x.double() for x in xs), list(zip(xs, vectors, strict=True))
    got = world.run(call, inputs, name="all_reduce_bias", symmetric=True)
    assert_all_near(got, [total + bias for bias in vectors], 4e-3)
    got = world.run(call, inputs, name="all_reduce_rms_norm")
    assert_all_near(got[-1], [rms_norm(total, [48], vectors[-1].double(), 1e-5), total], 4e-3)
