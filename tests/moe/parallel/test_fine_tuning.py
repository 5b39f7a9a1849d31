"""Frozen weights and adapters, split over ranks, against float64."""

import pytest
import torch

from support.adapted import Adapted
from support.compare import assert_all_near
from support.families import Experts
from support.layers import TOLERANCE
from support.ranks import worlds


def run(group, *tensors, format, **options):
    tuned = Adapted(Experts(*tensors[:-4]), tensors[-4:])
    return tuned.run("biased", format, group=group, capacity=128, **options)


def check(world, tokens, format, device, **options):
    tuned = Adapted.draw("biased", sum(tokens), 160, 96, 2 * world.size, 2, device)
    shares = [(*own.layer, *own.factors) for own in tuned.split(tokens)]
    joined = [
        torch.cat(parts) for parts in zip(*world.run(run, shares, format=format, **options), strict=True)
    ]
    assert_all_near(joined, tuned.exact("biased", format), TOLERANCE[options["recipe"]])


@worlds(distributed=(2,))
@pytest.mark.parametrize(
    ("recipe", "exact"), [("bf16", False), ("fp8", False), ("mxfp8", True), ("nvfp4", False)]
)
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_on_torch_distributed(world, format, recipe, exact, device):
    check(world, [37, 23], format, device, recipe=recipe, exact=exact)


@worlds(kernels=(2,))
def test_on_symmetric_memory(world, device):
    check(world, [60, 0], "fp8_128x128", device, recipe="fp8")
    assert {"portable_dispatch", "lora_shrink", "lora_factor_gradient"} <= set(world.launches)
