"""Before a step changes anything, the ranks of each mesh check that they are about to take the same one.

The check runs on the hosts, so it never synchronizes with a device.
"""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from torch.distributed.device_mesh import DeviceMesh

from narrowgauge.comm import CommError
from narrowgauge.comm.control import member_of
from narrowgauge.comm.members import Process
from narrowgauge.core.dtensors import is_dtensor

_OPTIONS = ("algorithm", "split", "transposed")


def check_agreement(groups: Iterable[Mapping[str, Any]]) -> None:
    by_mesh = collections.defaultdict(list)
    for group in groups:
        for index, parameter in enumerate(group["params"]):
            if is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is not None:
                by_mesh[parameter.device_mesh].append((parameter, group, index))
    for mesh, entries in by_mesh.items():
        layouts = [
            (parameter.shape, parameter.dtype, parameter.placements, *(group[name] for name in _OPTIONS))
            for parameter, group, _ in entries
        ]
        gradients = [getattr(parameter.grad, "placements", None) for parameter, _, _ in entries]
        mismatch = _first_mismatch(mesh, [layouts, gradients])
        if mismatch == 0:
            raise CommError(
                f"all ranks of {mesh} must give Muon the same parameters, in the same order and groups; "
                "got different shapes, dtypes, placements or splits"
            )
        if mismatch == 1:
            culprit = _first_mismatch(mesh, gradients) or 0
            parameter, group, index = entries[culprit]
            name = group["param_names"][index] if "param_names" in group else "a parameter"
            raise CommError(
                f"{name} of shape {tuple(parameter.shape)} must have a gradient on all ranks of its mesh, "
                f"with the same placements, or on none; they differ, and here it has {gradients[culprit]}"
            )


def _first_mismatch(mesh: DeviceMesh, facts: Sequence[object]) -> int | None:
    """The index of the first fact on which any two ranks differ. All ranks get the same answer."""
    digests = [int.from_bytes(hashlib.blake2b(repr(fact).encode(), digest_size=7).digest()) for fact in facts]
    # The largest of each, and the negative of the smallest.
    extremes = [*digests, *(-digest for digest in digests)]
    for dim, size in enumerate(mesh.shape):
        if size > 1:
            member = cast(Process, member_of(mesh.get_group(dim)))
            extremes = list(map(max, *member.hosts.exchange(extremes, member.timeout)))
    return next((i for i in range(len(facts)) if extremes[i] != -extremes[len(facts) + i]), None)
