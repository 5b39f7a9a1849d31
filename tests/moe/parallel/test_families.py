"""Every family's experts, split over ranks, against the same layer on one."""

import pytest
import torch

from support.compare import assert_all_near, assert_near
from support.families import Experts
from support.layers import TOLERANCE
from support.ranks import worlds


def run(group, *tensors, name, **options):
    return Experts(*tensors).run(name, group=group, capacity=128, **options)


def check(world, name, tokens, device, **options):
    layer = Experts.draw(name, sum(tokens), 144, 48, 2 * world.size, 2, device)
    results = world.run(run, [tuple(own) for own in layer.split(tokens)], name=name, **options)
    joined, wanted = [torch.cat(parts) for parts in zip(*results, strict=True)], layer.exact(name)
    bound = TOLERANCE[options["recipe"]]
    assert_all_near(joined, layer.run(name, **options), bound)
    # Behind a clamp, a rounding can change an element's whole gradient, on one rank too.
    for index in (0, 2, 4, 6) if name in ("gpt-oss", "normed") else range(len(wanted)):
        assert_near(joined[index], wanted[index], bound)


@worlds(distributed=(2,))
@pytest.mark.parametrize(
    ("recipe", "exact"), [("bf16", False), ("fp8", False), ("mxfp8", True), ("nvfp4", False)]
)
@pytest.mark.parametrize("name", ["biased", "gpt-oss", "nemotron", "python", "normed"])
def test_on_torch_distributed(world, name, recipe, exact, device):
    check(world, name, [37, 23], device, recipe=recipe, exact=exact)


@worlds(kernels=(2,))
@pytest.mark.parametrize(
    ("name", "recipe"), [("gpt-oss", "fp8"), ("biased", "bf16"), ("nemotron", "nvfp4"), ("normed", "fp8")]
)
def test_on_symmetric_memory(world, name, recipe, device):
    check(world, name, [37, 0], device, recipe=recipe)
    assert {"portable_dispatch", "portable_combine"} <= set(world.launches)
