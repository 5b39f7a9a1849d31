"""Grouped products to test on, and their float64 answers."""

import itertools
from typing import NamedTuple

import torch

import narrowgauge as ng

# "mxfp8" differs from "fp8" only in its scale rule, and has tests of its own.
RECIPES = ["bf16", "fp8", "nvfp4"]
# Against float64 on Gaussian data: e4m3 keeps 4 bits of each operand, e2m1 2,
# and bfloat16 8 bits of the result.
TOLERANCE = {"bf16": 0.003, "fp8": 0.045, "mxfp8": 0.045, "nvfp4": 0.16}


def gaussian(*shape, device, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(seed)).to(dtype)


def ends_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


class Problem(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    offs: torch.Tensor
    grad: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def draw(
        cls, sizes, inputs, outputs, device, *, tail=0, bias=False, transposed=True, dtype=torch.bfloat16
    ):
        """The tail's rows are NaN in both x and the gradient, since nothing may read them."""
        rows, groups = sum(sizes) + tail, len(sizes)
        shapes = [(rows, inputs), (groups, outputs, inputs), (rows, outputs), (groups, outputs)]
        x, w, grad, b = (
            gaussian(*shape, device=device, dtype=dtype, seed=i) for i, shape in enumerate(shapes)
        )
        x[sum(sizes) :] = grad[sum(sizes) :] = torch.nan
        return cls(
            x, w.mT if transposed else w.mT.contiguous(), ends_of(sizes, device), grad, b if bias else None
        )

    def run(self, multiply=ng.grouped_mm, **options):
        """The output, then the gradients of x, w and any bias."""
        leaves = [t.detach().requires_grad_() for t in (self.x, self.w, self.bias) if t is not None]
        out = multiply(
            leaves[0], leaves[1], self.offs, bias=None if self.bias is None else leaves[2], **options
        )
        return out, *torch.autograd.grad(out, leaves, self.grad.to(out.dtype))

    def exact(self):
        x, w, grad = self.x.double(), self.w.double(), self.grad.double()
        out, dx, dw = torch.zeros_like(grad), torch.zeros_like(x), torch.zeros_like(w)
        dbias = w.new_zeros(w.shape[0], w.shape[2])
        for group, (start, end) in enumerate(itertools.pairwise([0, *self.offs.tolist()])):
            rows = slice(start, end)
            out[rows] = x[rows] @ w[group] + (0 if self.bias is None else self.bias[group])
            dx[rows], dw[group], dbias[group] = (
                grad[rows] @ w[group].T,
                x[rows].T @ grad[rows],
                grad[rows].sum(0),
            )
        return (out, dx, dw) if self.bias is None else (out, dx, dw, dbias)


def break_fp8_wgrad(monkeypatch, spoil):
    """In the reference, `spoil(out)` takes its place."""
    from narrowgauge.gemm import reference

    def gemm(problem, run=reference.gemm):
        spoil(problem.out) if problem.is_k_grouped and problem.a.is_blockwise else run(problem)

    monkeypatch.setattr(reference, "gemm", gemm)


def nvfp4_by_row(x):
    """In NVFP4, with a second scale that follows the power of two above each row's amax."""
    scale = 2.0 ** (x.cpu().float().abs().amax(1, keepdim=True).frexp().exponent - 11)
    with ng.backend("reference"):
        return ng.quantize(x.cpu() / scale, "nvfp4", encode_scale=2688 / 2048).dequantize() * scale
