"""Our cheap ways to launch hand the driver the bytes that the installed Triton's own way does.

Triton's real launcher and TMA encoder run here, over a driver that only reports what it is sent.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import subprocess
import sys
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
from narrowgauge.runtime import launch, plans
from narrowgauge.runtime.context import watching_launches
from narrowgauge.runtime.plans import cache, source
from support import offline
from support.dense import Dense
from support.layers import Layer
from support.problems import Problem
from support.replaying import never_replaying, planning_on

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested instead"),
    pytest.mark.xdist_group("launcher"),
]
CPU = torch.device("cpu")
OPERATIONS = ("grouped_mm", "dense", "experts", "parallel")
CASES = [*itertools.product(("triton", "hopper"), ("fp8", "mxfp8", "bf16"), OPERATIONS)]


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


class Renamed:
    """A compiled kernel of a Triton that calls some of its fields something else."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getattr__(self, name):
        return getattr(object() if name in ("packed_metadata", "src") else self._kernel, name)

    def __getitem__(self, grid):
        return self._kernel[grid]


@contextlib.contextmanager
def on_a_hopper():
    """CPU tensors pass for a GPU's. No kernel runs, so nothing may check their values."""
    with offline.compiling_for(90):
        pass  # It imports every module that asks about the device.
    answers = {
        "capability": 90,
        "multiprocessors": 132,
        "check_ends": None,
        "check_ids": None,
        "current_stream": 0,
    }
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("narrowgauge.")]:
            for query in answers.keys() & vars(module).keys():
                stack.enter_context(
                    mock.patch.object(module, query, lambda *_, answer=answers[query]: answer)
                )
        stack.enter_context(planning_on(CPU))
        yield


def step(operation, recipe, tokens, group=None):
    """Returns what runs a forward and a backward pass."""
    if operation == "grouped_mm":
        return functools.partial(Problem.draw([tokens - 1, 1], 256, 256, CPU).run, recipe=recipe)
    if operation == "dense":
        return functools.partial(Dense.draw((2, tokens), 256, 256).run, recipe=recipe)
    if operation == "newton_schulz":
        return functools.partial(ng.optim.newton_schulz, torch.ones(16, 512, 512).bfloat16(), steps=1)
    options = {} if group is None else {"group": group, "capacity": 8192}
    return functools.partial(Layer.draw(tokens, 256, 128, 4, 2, CPU).run, recipe=recipe, **options)


def with_named_addresses(sent, tensors):
    """Each address becomes its offset in a storage, and the storages are numbered as they come."""
    spans = {(each := x.untyped_storage()).data_ptr(): each.nbytes() for x in tensors}
    numbers = {}

    def name(value):
        address = int.from_bytes(value[:8], "little")
        start = next((start for start, size in spans.items() if start <= address < start + size), None)
        return (
            value if start is None else (numbers.setdefault(start, len(numbers)), address - start, value[8:])
        )

    return [(*launched[:-1], [*map(name, launched[-1])]) for launched in sent]


def send_every_way():
    sent, alive, run, empty = {}, [], launch._run, source._empty

    def run_and_keep(call, gpu):
        values = [getattr(value, "base", value) for value in call.arguments]
        alive.extend(filter(torch.is_tensor, values))
        run(call, gpu)

    def take(work):
        driver.sent.clear(), work()
        return with_named_addresses(driver.sent, alive)

    with (
        on_a_hopper(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(launch, "_run", side_effect=run_and_keep) as unplanned,
        mock.patch.object(source, "_empty", lambda *layout: alive.append(empty(*layout)) or alive[-1]),
        warnings.catch_warnings(record=True) as caught,
    ):
        driver = AbsentDriver(folder)
        for case in (("experts", "fp8"), ("grouped_mm", "bf16"), ("newton_schulz", None)):
            ways, work, traced = sent.setdefault(case[0], {}), step(*case, 333), step(*case, 64)
            with never_replaying():
                launch._compiled.clear()
                with mock.patch.object(launch, "is_hooked", return_value=True):
                    ways["Triton's"] = take(work)
                ways["remembered"] = take(work)
            traced(), traced(), unplanned.reset_mock()
            ways["replayed"] = take(work)
            assert not unplanned.called
            plans.forget()
            launch._compiled.update({key: Renamed(kernel) for key, kernel in launch._compiled.items()})
            traced(), traced()
            ways["public"] = take(work)
    return sent, [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def outcome():
    return offline.in_compiler_process(send_every_way)


@pytest.mark.parametrize("way", ["remembered", "replayed", "public"])
def test_the_driver_gets_what_triton_would_send(way, outcome):
    sent, _ = outcome
    for name, ways in sent.items():
        assert len(ways[way]) >= 4
        assert ways[way] == ways["Triton's"], name


def test_the_launches_have_every_kind_of_parameter(outcome):
    values = [
        value for ways in outcome[0].values() for launched in ways["replayed"] for value in launched[-1]
    ]
    assert {len(value) if type(value) is bytes else 8 + len(value[2]) for value in values} == {4, 8, 128}


def test_a_renamed_field_of_tritons_warns_once(outcome):
    for field, message in zip(("packed_metadata", "src"), outcome[1], strict=True):
        assert f"{field}, so each launch costs the host more time" in message


def count_plans():
    """For each case, why plans were refused, and what was traced or run unplanned at a new token count."""
    counts, made, make_plan = {}, [], cache.make_plan

    def note(*arguments):
        made.append(make_plan(*arguments))
        return made[-1]

    with (
        on_a_hopper(),
        mock.patch.object(triton.JITFunction, "run", return_value="compiled"),
        mock.patch.object(launch, "run_compiled"),
        mock.patch.object(launch.launcher, "driver_call", side_effect=launch.launcher.Unsupported),
        mock.patch.object(cache, "make_plan", note),
    ):
        group = offline.lone_rank(2)
        for name, recipe, operation in CASES:
            plans.forget(), made.clear()
            run = functools.partial(step, operation, recipe, group=group if operation == "parallel" else None)
            with ng.backend(name):
                run(256)(), run(256)()
                traced, launched = len(made), []
                with watching_launches(launched.append):
                    for tokens in (130, 255, 257, 512, 1000, 2049):
                        run(tokens)()
            refusals = [plan.refusal for plan in made if plan.refusal]
            unplanned = {each.kernel for each in launched if not each.is_replayed}
            counts[name, recipe, operation] = (refusals, len(made) - traced, unplanned, bool(launched))
    return counts


@pytest.fixture(scope="module")
def counts():
    return offline.in_compiler_process(count_plans)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_the_plans_of_one_token_count_serve_the_others(case, counts):
    assert counts[case] == ([], 0, set(), True)
