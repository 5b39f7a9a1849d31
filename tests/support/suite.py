"""Running a suite problem's reference and solution on the shared ranks, without the judge.

Problems use the default group, so the world's group stands in for it.
"""

import contextlib
import json
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from narrowgauge import suite
from support import golden
from support.ranks import own_device


@contextlib.contextmanager
def as_default_group(group):
    with mock.patch.object(dist.distributed_c10d._world, "_default_pg", group):
        yield


def call(group, *arguments, number, which):
    """For `world.run`. `which` is "reference" or "solution"."""
    arguments = [a.to(own_device()) if isinstance(a, torch.nn.Module) else a for a in arguments]
    with as_default_group(group):
        return getattr(suite.problem(number), which)(*arguments)


def call_both(group, *, number):
    """For `world.run`: the reference's result and the solution's, on the problem's own inputs."""
    arguments = suite.problem(number).inputs(suite.Draw(group.rank(), group.size(), "tiny", own_device(), 0))
    return [call(group, *arguments, number=number, which=which) for which in ("reference", "solution")]


def drawn(number, ranks, seed=0):
    """Each rank's tiny inputs, on the CPU."""
    draws = (suite.Draw(rank, ranks, "tiny", torch.device("cpu"), seed) for rank in range(ranks))
    return [suite.problem(number).inputs(draw) for draw in draws]


def recorded(name):
    """Each of the two ranks' arguments, and each one's outputs, from ParallelKernelBench's reference."""
    ranks = read_recording(golden.path(f"problems/{name}.npz"))
    return ([rank[part] for rank in ranks] for part in ("args", "outputs"))


def read_recording(path, make_group=None):
    """For each rank: its `args`, its `outputs`, and by number what some arguments held `after` the call."""
    arrays = np.load(path)

    def restore(entry):
        match entry["kind"]:
            case "tensor":
                dtype = getattr(torch, entry["dtype"].removeprefix("torch."))
                return torch.from_numpy(arrays[entry["key"]]).to(dtype)
            case "list" | "tuple":
                return (list if entry["kind"] == "list" else tuple)(map(restore, entry["items"]))
            case "linear":
                weight, bias = restore(entry["weight"]), restore(entry["bias"])
                layer = torch.nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
                layer.load_state_dict({"weight": weight, "bias": bias})
                return layer
            case "size":
                return torch.Size(entry["value"])
            case "dict":
                return {key: restore(item) for key, item in entry["items"].items()}
            case "group":
                return make_group(tuple(entry["ranks"]))
            case "sparse":
                parts = restore(entry["indices"]), restore(entry["values"]), entry["shape"]
                with torch.sparse.check_sparse_tensor_invariants():
                    return torch.sparse_coo_tensor(*parts).coalesce()
        return entry.get("value")

    return [
        {part: tuple(map(restore, rank[part])) for part in ("args", "outputs")}
        | {"after": {int(index): restore(entry) for index, entry in rank.get("after", {}).items()}}
        for rank in json.loads(str(arrays["meta"]))["ranks"]
    ]
