"""Which tests share an xdist worker, and so the processes that it has started, and in what order they run."""

import zlib

import pytest
import torch


def sharing(name, *, part=None):
    """A mark. On a GPU each `part` goes to a worker of its own, since one would take too long over all."""
    is_apart = part is not None and torch.cuda.is_available()
    return pytest.mark.xdist_group(f"{name}, {part}" if is_apart else name)


# On a GPU, the tests of the rank processes are cut into parts that take about as long as each other.
_POOLS = {"test_dense.py": "dense", "comm": "comm", "fused": "fused", "parallel": "experts", "suite": "suite"}


def groups_of(item):
    return [mark.args[0] for mark in item.iter_markers("xdist_group")]


def arrange_for_a_cpu(items):
    """The longest tests first, or one worker would finish them alone."""
    items.sort(key=lambda item: (item.path.name != "test_compilation.py", item.path.parent.name != "train"))


def arrange_for_a_gpu(items):
    """Neighbours mostly need the same kernels, so they are shuffled apart rather than wait for each other."""
    for item in items:
        if groups_of(item) == ["processes"]:
            pool = _POOLS.get(item.path.name) or _POOLS.get(item.path.parent.name, "others")
            pool = f"{pool} on NCCL" if item.get_closest_marker("nccl") else pool
            item.add_marker(pytest.mark.xdist_group(pool), append=False)
    items.sort(key=lambda item: 0 if groups_of(item) else zlib.crc32(item.nodeid.encode()))
