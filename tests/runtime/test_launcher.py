"""Our cheap ways to launch hand the driver the bytes that the installed Triton's own way does.

Triton's real launcher and TMA encoder run here, over a driver that only reports what it is sent.
"""

import ctypes
import os
import re
import subprocess
import tempfile
import warnings
from ctypes import CFUNCTYPE, POINTER, c_size_t, c_uint, c_void_p
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from triton.backends.nvidia import driver as nvidia

import narrowgauge as ng
from narrowgauge.core import graphs, tape
from narrowgauge.runtime import launch
from support import offline
from support.problems import Problem

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead"),
    pytest.mark.xdist_group("launcher"),
]
CPU = torch.device("cpu")


class AbsentDriver:
    def __init__(self, folder):
        library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("absent_driver.c")
        options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run(["cc", *options, source, "-o", library], check=True)
        Path(folder, "libcuda.so").symlink_to(library)
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        self.sent, self._sizes, self._library = [], {}, ctypes.CDLL(library)
        self._callbacks = {
            "report": CFUNCTYPE(None, c_void_p, c_uint, c_uint, c_uint, POINTER(c_void_p))(self._report),
            "parameter_size": CFUNCTYPE(c_size_t, c_void_p, c_size_t)(lambda f, i: [*self._sizes[f], 0][i]),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(callback, c_void_p).value
        triton.knobs.runtime.kernel_load_end_hook.add(self._load)
        driver = nvidia.CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
        driver.get_device_capability = lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)

    def _load(self, module, function, name, files, digest):
        """The kernel itself says what it takes."""
        ptx = Path(files[f"{name}.ptx"]).read_text()
        declared = re.findall(rf"^\s*\.param .*?\.[a-z](\d+) .*?{name}_param_\d+(?:\[(\d+)\])?", ptx, re.M)
        self._sizes[function] = [int(bits) // 8 * int(count or 1) for bits, count in declared]

    def _report(self, function, programs, threads, shared_bytes, parameters):
        values = [ctypes.string_at(parameters[i], size) for i, size in enumerate(self._sizes[function])]
        self.sent.append((function, programs, threads, shared_bytes, values))

    def take(self):
        (only,) = self.sent
        self.sent.clear()
        return only


class Renamed:
    """A compiled kernel of a Triton that calls one of its fields something else."""

    def __init__(self, kernel, field):
        self._kernel, self._field = kernel, field

    def __getattr__(self, name):
        return getattr(object() if name == self._field else self._kernel, name)

    def __getitem__(self, grid):
        return self._kernel[grid]


def launches_of_real_calls():
    calls = []
    with offline.compiling_for(90), mock.patch.object(launch, "_run", lambda call, _: calls.append(call)):
        for recipe in ("fp8", "bf16"):
            Problem.draw([70, 131], 256, 256, CPU).run(recipe=recipe)
        ng.optim.newton_schulz(torch.ones(512, 512, dtype=torch.bfloat16), steps=1)
    return {call.kernel.fn.__name__: call for call in calls}


def as_replayed(kernel, call):
    """With addresses in place of tensors."""
    tensors = [getattr(value, "base", value) for value in call.arguments]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors if torch.is_tensor(x)}
    recorder = tape.Recorder([torch.empty(0, dtype=torch.uint8).set_(each) for each in storages.values()])
    recorder.add_launch(kernel, call.programs, (*call.arguments, *call.constants))
    return recorder.finish([]).launches[0].arguments(list(storages))


def send_every_way():
    calls, sent = launches_of_real_calls(), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(launch, "current_stream", return_value=0),
        warnings.catch_warnings(record=True) as caught,
    ):
        driver = AbsentDriver(folder)
        for name, call in calls.items():
            ways = sent[name] = {}
            for way in ("Triton's", "remembered"):
                launch._run(call, 0)
                ways[way] = driver.take()
            kernel = [*launch._compiled.values()][-1]
            arguments = as_replayed(kernel, call)
            for way, each in (("replayed", kernel), ("public", Renamed(kernel, "packed_metadata"))):
                launch.run_compiled(each, call.programs, 0, arguments)
                ways[way] = driver.take()
            graphs.Graph([(kernel, call.programs, arguments)])
            ways["graph"] = driver.take()
            with pytest.raises(graphs.Unsupported):
                graphs.Graph([(Renamed(kernel, "src"), call.programs, arguments)])
    return sent, [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def outcome():
    return offline.in_compiler_process(send_every_way)


@pytest.mark.parametrize("way", ["remembered", "replayed", "public", "graph"])
def test_the_driver_gets_what_triton_would_send(way, outcome):
    sent, _ = outcome
    assert {"hopper_fp8_cast", "hopper_fp8_gemm", "hopper_bf16_gemm"} <= set(sent)
    for name, ways in sent.items():
        assert ways[way] == ways["Triton's"], name


def test_the_launches_have_every_kind_of_parameter(outcome):
    sent, _ = outcome
    assert {len(value) for ways in sent.values() for value in ways["graph"][-1]} == {4, 8, 128}


def test_a_renamed_field_of_tritons_warns_once(outcome):
    slower, no_graphs = outcome[1]
    assert "packed_metadata, so each launch costs the host more time" in slower
    assert "src, so repeated calls launch their kernels one by one" in no_graphs
