"""What a plan computes at sizes that it was not traced at is what Python and torch compute there."""

import operator
import random

import pytest
import torch

from narrowgauge.runtime.plans import cache, maximum, minimum

CPU = torch.device("cpu")
ARITHMETIC = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.mul,
    operator.or_,
    operator.and_,
    minimum,
    maximum,
]
ARITHMETIC += [lambda a, b: a // (b or 1), lambda a, b: a % (b or 1), lambda a, b: (a * b) // (b or 1)]
ARITHMETIC += [lambda a, b: (a + b) % 16, lambda a, b: (a * 32 | b) % 16, lambda a, b: (a + 127) // 128]
DECISIONS = [
    min,
    max,
    operator.eq,
    operator.le,
    operator.gt,
    lambda a, b: a.bit_length(),
    lambda a, b: a or b,
]


def compare_elsewhere(function, draw, rng, describe=lambda result, _: result):
    """Returns how many other calls the plan served."""
    traced = draw(rng)
    plan, served = cache.make_plan(function, cache.Trace(traced, CPU)), 0
    assert plan.refusal is None
    for arguments in (traced, *(draw(rng) for _ in range(12))):
        if (got := plan.replay(arguments)) is not cache.MISS:
            assert describe(got, arguments) == describe(function(*arguments), arguments), plan.source
            served += arguments is not traced
        else:
            assert arguments is not traced, plan.source
    return served


def test_arithmetic_and_decisions():
    served = 0
    for seed in range(300):

        def compute(x, sizes, seed=seed):
            rng, values = random.Random(seed), [*sizes, *sizes, 0, 1, -3, 16, 128]
            for _ in range(8):
                operation = rng.choice(DECISIONS if rng.random() < 0.15 else ARITHMETIC)
                values.append(operation(rng.choice(values), rng.choice(values)) + 0)
            return values

        def draw(rng, x=torch.empty(1)):  # noqa: B008
            return x, torch.Size(
                rng.choice([0, *[1, 2, 7, 16, 48, 127, 128, 129, 2**31] * 3]) for _ in range(3)
            )

        served += compare_elsewhere(compute, draw, random.Random(seed))
    assert served > 1000


VIEWS = {
    "mT": lambda x: x.mT,
    "T": lambda x: x[0].T[None] if x.shape[0] else x,
    "permute": lambda x: x.permute(2, 0, 1),
    "slice": lambda x: x[1:, :-1],
    "step": lambda x: x[..., ::2],
    "clamped slice": lambda x: x[:, -3:5],
    "select": lambda x: x[:, -1].unsqueeze(0) if x.shape[1] else x,
    "split": lambda x: x.tensor_split(2, dim=2)[1],
    "narrow": lambda x: x.narrow(1, x.shape[1] // 2, x.shape[1] // 2),
    "flatten": lambda x: x.flatten(0, 1).unsqueeze(-1),
    "reshape": lambda x: x.reshape(x.shape[0], 1, x.shape[1] * x.shape[2]),
    "unflatten": lambda x: x.unflatten(0, (1, -1))[0] if x.numel() else x,
    "regroup": lambda x: x.reshape(x.shape[2], x.shape[1], x.shape[0]),
    "same width": lambda x: x.view(torch.int32).view(torch.float32),
    "bytes": lambda x: (
        x.flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)[None, None, 4:]
        .view(torch.float32)
        if x.numel()
        else x
    ),
    "contiguous": lambda x: x.contiguous(),
}


def layout_and_values(result, arguments):
    """The strides of a dimension of one element address nothing."""
    view, *facts = result
    strides = [stride for size, stride in zip(view.shape, view.stride(), strict=True) if size > 1]
    is_view = view.untyped_storage().data_ptr() == arguments[0].untyped_storage().data_ptr()
    return view.shape, view.dtype, view.tolist(), view.numel() and (strides, is_view), facts


@pytest.mark.parametrize("first", VIEWS)
def test_views(first):
    served = 0
    for seed in range(25):
        rng = random.Random(f"{first} {seed}")
        chain, order, gap = [first, *rng.choices(list(VIEWS), k=2)], rng.sample(range(3), 3), seed % 2

        def view(x, chain=chain):
            for name in chain:
                x = VIEWS[name](x)
            return x, x.shape, x.is_contiguous(), x.numel(), x.data_ptr() % 16 == 0

        def draw(rng, order=order, gap=gap):
            a, b, c = (rng.choice([0, 1, 1, 2, 3, *[4, 6, 8] * 4]) for _ in range(3))
            whole = torch.arange(float(a * b * (c + 4 * gap))).view(a, b, c + 4 * gap)
            return (whole[..., 4 * gap :].permute(order),)

        served += compare_elsewhere(view, draw, rng, layout_and_values)
    assert served > 25
