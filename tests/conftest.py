import gc
import os
import sys

# numpy's products are small here, and its idle threads would spin on the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import inductor, workers

# Ranks as streams need a queue each, and CUDA reads this when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

gc.set_threshold(20_000)
_pools = []

HAS_GPU = torch.cuda.is_available()
# With TRITON_OVERRIDE_ARCH, the GPU runs another card's code.
HAS_HOPPER = (
    HAS_GPU and "TRITON_OVERRIDE_ARCH" not in os.environ and torch.cuda.get_device_capability() == (9, 0)
)

if HAS_GPU:
    from support import compile_once

    compile_once.use_in_all_processes()
else:
    # gloo's thread spins on a lock whose holder it has preempted. Under this policy it preempts nobody.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from narrowgauge.runtime.compat.interpreter.repairs import repair

    repair()
inductor.compile_plainly()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the tests of endurance at their full length")


@pytest.fixture
def is_soaking(request):
    return request.config.getoption("soak")


# Before xdist reads the groups.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_never_replayed(item)]
    (workers.arrange_for_a_gpu if HAS_GPU else workers.arrange_for_a_cpu)(items)


def _is_never_replayed(item):
    """An empty tensor's microscaled cast is the reference's, which no plan holds."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return str(given.get("backend")).endswith("_replayed") and given.get("exact") and "empty" in item.name


def pytest_collection_finish():
    # Each full collection would walk all of torch, transformers and the tests.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper") and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU (sm_90)")
    if (item.get_closest_marker("gpu") or item.get_closest_marker("nccl")) and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def no_plans_from_other_tests():
    """A test may change what a launch depends on."""
    from narrowgauge.runtime import plans

    plans.forget()


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def launches():
    """The name of every kernel launched during the test, from any thread, replayed or not."""
    from narrowgauge.runtime.context import watching_launches

    names = []
    with watching_launches(lambda launched: names.append(launched.kernel)):
        yield names


@pytest.fixture(scope="session")
def processes():
    from support import ranks

    with ranks.Processes(4 if HAS_GPU else 6) as pool:
        _pools.append(pool)
        yield pool


@pytest.fixture(scope="session")
def nccl_processes():
    from support import ranks

    with ranks.Processes(4, "cpu:gloo,cuda:nccl") as pool:
        _pools.append(pool)
        yield pool


# Last, once the test's mocks are gone.
@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """Many workers share a GPU's memory, so none holds on to much of it, or to idle ranks."""
    if HAS_GPU and nextitem is not None:
        if "processes" not in workers.groups_of(nextitem):
            for pool in _pools:
                pool.stop()
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
            # A failed test's traceback holds its tensors, and pytest keeps it until the next test's call.
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture
def world(request):
    """Ranks to run a function on. Parametrize it with `support.ranks.worlds`."""
    from support import ranks

    kind, size = request.param
    if kind == "streams":
        return ranks.StreamWorld(size)
    if kind == "nccl":
        return request.getfixturevalue("nccl_processes").world(size, "distributed")
    return request.getfixturevalue("processes").world(size, kind)


@pytest.fixture
def dirty_memory():
    """Every new tensor starts as NaN, or as its largest integer, so nothing unwritten passes for zero."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    yield
    torch.use_deterministic_algorithms(False)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and not _names(metafunc, "backend"):
        ways = ["", "_replayed"] if metafunc.definition.get_closest_marker("replayed") else [""]
        marks = {"triton": (), "hopper": pytest.mark.hopper}
        kernels = [pytest.param(name + way, marks=marks[name]) for name in marks for way in ways]
        metafunc.parametrize("backend", ["reference", *kernels], indirect=True)


def _names(metafunc, argument):
    return any(argument in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


@pytest.fixture
def backend(request, launches, dirty_memory, device):
    """Run the test on each back end, with dirty memory, and fail it if that back end did not do the work."""
    import narrowgauge as ng
    from support.replaying import always_replaying, never_replaying

    name, _, is_replayed = request.param.partition("_")
    if name == "triton" and not HAS_GPU and request.node.get_closest_marker("large"):
        pytest.skip("too large for Triton's interpreter")
    with ng.backend(name), always_replaying(device) if is_replayed else never_replaying() as replayed:
        yield name
    assert replayed or not is_replayed
    families = {kernel.split("_")[0] for kernel in launches} & {"portable", "hopper"}
    if name == "reference":
        assert not launches
    elif not request.node.get_closest_marker("any_kernel"):
        assert "hopper" in families if name == "hopper" else families == {"portable"}
    if name == "hopper" and not request.node.get_closest_marker("any_kernel"):
        assert "portable_gemm" not in launches
