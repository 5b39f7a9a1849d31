import pytest
import torch

import narrowgauge as ng
from support.compare import assert_near, assert_same_bits
from support.problems import Problem

ROWS, SQUARES = "fp8_1x128", "fp8_128x128"


@pytest.mark.parametrize("inputs", [256, 208])
@pytest.mark.parametrize(
    ("x_format", "x_dim", "w_format", "w_dim", "swizzle"),
    [
        (ROWS, -1, SQUARES, -2, False),
        (ROWS, -1, SQUARES, -2, True),
        (ROWS, -1, SQUARES, -1, True),
        (SQUARES, -2, SQUARES, -2, False),
        pytest.param(ROWS, -1, ROWS, -2, False, marks=pytest.mark.any_kernel),
    ],
)
def test_equals_the_product_of_the_decoded_operands(
    x_format, x_dim, w_format, w_dim, swizzle, inputs, backend, device
):
    problem = Problem.draw([70, 0, 131], inputs, 144, device)
    problem.x[100:] *= 50
    problem.w[:, 128:] *= 9
    qx = ng.quantize(problem.x, x_format, dim=x_dim, swizzle=swizzle)
    qw = ng.quantize(problem.w, w_format, dim=w_dim, swizzle=swizzle)
    offs = problem.offs - problem.offs.new_tensor([0, 0, 10])
    got = ng.scaled_grouped_mm(qx, qw, offs, out_dtype=torch.float32)
    assert_near(got, problem._replace(x=qx.dequantize(), w=qw.dequantize(), offs=offs).exact()[0], 4e-4)
    assert not got[-10:].any()


def test_is_the_forward_product_of_the_fp8_recipe(backend, device):
    x, w, offs, *_ = Problem.draw([70, 131], 256, 144, device)
    got = ng.scaled_grouped_mm(ng.quantize(x, ROWS), ng.quantize(w, SQUARES, dim=-2), offs)
    assert_same_bits(got, ng.grouped_mm(x, w, offs))
