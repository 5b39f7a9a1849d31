import itertools

import pytest
import torch
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend
from triton.tools.ragged_tma import create_ragged_descriptor

from narrowgauge.gemm.hopper.descriptors import ragged, tiled
from narrowgauge.runtime import context, launch
from support.problems import Problem


@pytest.mark.parametrize("on_value", [True, False])
def test_arguments_that_share_a_key_share_tritons_kernel(on_value):
    buffers = [torch.empty(64, 64, dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    values = [
        *(
            None,
            0,
            1,
            2,
            4,
            8,
            16,
            17,
            32,
            -1,
            -16,
            2**31 - 16,
            2**31 - 1,
            2**31,
            2**31 + 1,
            2**32,
            2**40 + 1,
        ),
        *(buffer[0, start:] for buffer in buffers for start in (0, 1, 2, 4, 8)),
        *(tiled(buffer, rows, 64) for buffer in buffers for rows in (64, 128)),
        *(ragged(buffer, 64, 64, 64, 64) for buffer in buffers),
    ]
    for a, b in itertools.combinations(values, 2):
        parameters = [launch.Specializes(on_value)]
        if launch.specialization((a,), parameters) == launch.specialization((b,), parameters):
            first, second = (
                native_specialize_impl(CUDABackend, value, False, on_value, True) for value in (a, b)
            )
            assert first == second, (a, b)


def test_a_ragged_descriptor_has_tritons_geometry():
    x = torch.empty(8, 96)[:, :64]
    ours, theirs = ragged(x, 64, 96, 8, 32), create_ragged_descriptor(x, [8, 32])
    assert (ours.shape, ours.strides, ours.block_shape) == (theirs.shape, theirs.strides, theirs.block_shape)


def test_a_launch_happens_on_the_tensors_device_and_restores_the_current_one(monkeypatch):
    current, seen = [0], []
    monkeypatch.setattr(context, "current_gpu", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(launch.this_thread, "has_context", False)
    monkeypatch.setattr(launch, "_run", lambda call, gpu: seen.append((gpu, current[-1])))
    for gpu in (1, 1, 0, 1):
        launch.launch(torch.device("cuda", gpu), launch.Launch(None, 1, ()))
        assert current[-1] == 0
    assert seen == [(1, 1), (1, 1), (0, 0), (1, 1)]


@pytest.mark.gpu
def test_a_profilers_hook_sees_every_launch(device, launches):
    import triton

    problem, seen = Problem.draw([70], 144, 80, device), []
    problem.run()
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        problem.run()
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert 2 * len(seen) == len(launches) == 14
