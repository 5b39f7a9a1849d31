"""Gluon's asynchronous copies and views, whose first names Triton 3.9 no longer takes."""

from typing import Any

from narrowgauge.runtime.compat.lookup import MissingName, find, required

_LANGUAGE = "triton.experimental.gluon.language"
_COST = "Hopper runs the portable kernels, which are slower"
_getters = []


def _either(owner: str, *names: str) -> Any:
    paths = [f"{_LANGUAGE}{owner}{name}" for name in names]
    _getters.append(required(*paths, cost=_COST))
    return find(*paths)


async_load = _either(".nvidia.ampere.async_copy:", "async_load", "async_copy_global_to_shared")
tma_load = _either(".nvidia.hopper.tma:", "async_load", "async_copy_global_to_shared")
tma_store = _either(".nvidia.hopper.tma:", "async_store", "async_copy_shared_to_global")
reinterpret = _either(":shared_memory_descriptor.", "reinterpret", "_reinterpret")
# The kernels import these themselves.
_getters += [
    required("triton.experimental.gluon.nvidia.hopper:TensorDescriptor", cost=_COST),
    required("triton.tools.ragged_tma:to_ragged_indices", cost=_COST),
]


def find_obstacle() -> MissingName | None:
    """Why the Gluon kernels cannot be compiled."""
    try:
        for get in _getters:
            get()
    except MissingName as error:
        return error
    return None
