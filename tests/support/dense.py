"""A frozen dense layer with an adapter, and its float64 result on the decoded weight."""

import functools
from typing import NamedTuple

import torch
from torch.nn.functional import linear

import narrowgauge as ng
from narrowgauge.gemm.api import adapted_linear
from narrowgauge.gemm.lora import DenseFactors
from support.adapted import SCALE
from support.compare import assert_all_near
from support.problems import gaussian
from support.ranks import own_device

LEAVES = ("x", "bias", "a", "b")
# The adapter reads x and dy in bfloat16 whatever the recipe, so its own gradients are this near.
ADAPTER_TOLERANCE = 0.008


def ours(x, weight, bias, a, b, recipe="fp8"):
    return adapted_linear(x, weight, bias, DenseFactors(a, b, SCALE), recipe, False)


def exact(x, weight, bias, a, b):
    merged = weight.dequantize(torch.float64) + SCALE * b.double() @ a.double()
    return linear(x.double(), merged, bias.double())


class Dense(NamedTuple):
    x: torch.Tensor
    weight: ng.Quantized
    bias: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    grad: torch.Tensor

    @classmethod
    def draw(cls, leading, inputs=160, outputs=96, rank=5, format="fp8_128x128"):
        """The adapter's term is about as large as the weight's."""
        draw = functools.partial(gaussian, device=own_device())
        return cls(
            draw(*leading, inputs),
            ng.quantize(draw(outputs, inputs, seed=1), format),
            draw(outputs, seed=2),
            draw(rank, inputs, seed=3, dtype=torch.float32),
            draw(outputs, rank, seed=4, dtype=torch.float32) / rank**0.5,
            draw(*leading, outputs, seed=5),
        )

    def run(self, function=ours, trained=LEAVES, **options):
        """The output, and the gradients of `trained`."""
        leaves = {name: getattr(self, name).detach().requires_grad_() for name in trained}
        out = function(*self._replace(**leaves)[:5], **options)
        return out.detach(), *torch.autograd.grad(out, list(leaves.values()), self.grad.to(out.dtype))

    def check(self, tolerance=0.05, **options):
        got, want = self.run(**options), self.run(exact)
        assert_all_near(got[:3], want[:3], tolerance)
        assert_all_near(got[3:], want[3:], ADAPTER_TOLERANCE)
