"""Triton's real launcher, over a stand-in for its C function."""

import types

import pytest
import torch
from triton.backends.nvidia import driver

from narrowgauge.core import binding
from narrowgauge.gemm.hopper.descriptors import tiled


class Kernel:
    function, packed_metadata = 17, (4, 1, 0)

    def __init__(self, c_function, signature):
        self.run = object.__new__(driver.CudaLauncher)
        sizes = dict.fromkeys(("global_scratch", "profile_scratch"))
        vars(self.run).update({f"{name}_{field}": 0 for name in sizes for field in ("size", "align")})
        vars(self.run).update(num_ctas=1, launch_cooperative_grid=False, launch_pdl=False)
        self.run.launch = driver.wrap_handle_tensordesc(c_function, dict(enumerate(signature)), None)


@pytest.mark.parametrize("has_descriptor", [False, True])
def test_a_bound_launch_goes_straight_to_c_with_what_triton_would_pass(has_descriptor, monkeypatch):
    received, encoded = [], []
    monkeypatch.setattr(driver, "make_tensordesc_arg", lambda *given: encoded.append(given) or ["map", 64])
    first = tiled(torch.empty(64, 64), 64, 64) if has_descriptor else 4096
    signature = ["tensordesc<fp32[1, 1, 64, 64]>" if has_descriptor else "*fp32", "i32"]
    kernel = Kernel(types.MethodType(lambda calls, *values: calls.append(values), received), signature)
    call = binding.bind(kernel, 3, 9, [first, 5])
    assert not received
    call(), call()
    assert len(encoded) == has_descriptor
    kernel.run(3, 1, 1, 9, kernel.function, kernel.packed_metadata, None, None, None, first, 5)
    assert received == [received[-1]] * 3
