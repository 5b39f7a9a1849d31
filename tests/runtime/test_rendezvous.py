"""The store that we give torch's rendezvous, under the installed torch's own C++.

Mapping memory needs a GPU, but all that the ranks say to each other is in a header that torch ships.
"""

import concurrent.futures
import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import triton
from torch.utils import cpp_extension

import narrowgauge as ng
from narrowgauge.comm.hosts import Hosts
from narrowgauge.comm.symmetric.memory import RendezvousStore
from narrowgauge.runtime.compat import distributed

pytestmark = pytest.mark.xdist_group("rendezvous")


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    library, (folder, *_) = tmp_path_factory.mktemp("c++") / "exchange.so", cpp_extension.library_paths()
    includes = [*cpp_extension.include_paths(), Path(triton.__file__).parent / "backends/nvidia/include"]
    source = Path(__file__).with_name("store_exchange.cpp")
    linking = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lc10", "-ltorch_cpu"]
    options = ["-std=c++20", "-shared", "-fPIC", *(f"-I{each}" for each in includes)]
    subprocess.run(["c++", *options, source, "-o", library, *linking], check=True)
    function = ctypes.CDLL(library).exchange
    function.restype, function.argtypes = ctypes.c_char_p, (ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
    return function


def on_ranks(exchange, present, ranks, timeout=20):
    """Threads share torch's counter of steps, so its keys differ by rank, as after different groups."""
    store = dist.HashStore()

    def run(rank):
        hosts, values = Hosts(store, rank, ranks), torch.zeros(ranks, dtype=torch.int64)
        own = RendezvousStore(lambda purpose, value: hosts.gather_objects(purpose, timeout, value))
        with distributed.group_over(own, rank, ranks, f"rank-{rank}") as name:
            problem = exchange(name.encode(), -(2**40) - rank, values.data_ptr())
        return problem.decode() if problem else values.tolist()

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, present))


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_every_rank_gets_every_value_and_passes_the_barrier(exchange, ranks):
    assert on_ranks(exchange, range(ranks), ranks) == [[-(2**40) - rank for rank in range(ranks)]] * ranks


def test_a_missing_rank_is_named(exchange):
    for said in on_ranks(exchange, [0, 2], 3, timeout=0.2):
        assert f"{ng.comm.CommError.__name__}: rank 1 of the group did not arrive within 0.2 s" in said


@pytest.mark.skipif(torch.cuda.is_available(), reason="the collectives' tests call them in earnest")
def test_torchs_entry_points_take_our_arguments():
    """They get as far as missing the GPU. Other parameters would be a TypeError."""
    with pytest.raises(RuntimeError, match=r"(?i)cuda|driver"):
        distributed.empty_symmetric(16, torch.device("cuda", 0))
    with pytest.raises(RuntimeError, match=r"(?i)cpu"):
        distributed._rendezvous()(torch.empty(16, dtype=torch.uint8), "a group")
    with pytest.raises(RuntimeError, match=r"(?i)cuda|driver|nvml"):
        distributed.nvlinks(torch.device("cuda", 0))
