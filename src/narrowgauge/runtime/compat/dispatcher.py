"""The private names of torch's dispatcher, through which the suite's judge watches a solution.

A judge that saw less would pass wrong answers, so none of these has a substitute.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowgauge.runtime.compat.lookup import required

_COST = "the suite cannot judge solutions"
_all_operators = required("torch._C:_dispatch_get_all_op_names", cost=_COST)
_keys = required("torch._C:DispatchKey", cost=_COST)
_keys_of = required("torch._C:_dispatch_keys", cost=_COST)
_scoped_library = required("torch.library:_scoped_library", cost=_COST)
dispatch_mode = required("torch.utils._python_dispatch:TorchDispatchMode", cost=_COST)
_pending_class = required("torch.distributed._functional_collectives:AsyncCollectiveTensor", cost=_COST)
# A library's kernels go when it does.
_libraries: list[torch.library.Library] = []


def operator_names(namespace: str) -> list[str]:
    """Those that have a default overload."""
    names = (name.partition("::") for name in _all_operators()())
    return [name for space, _, name in names if space == namespace and "." not in name]


@contextlib.contextmanager
def intercepting(namespace: str, watchers: Mapping[str, Callable[[dict[str, Any]], None]]) -> Iterator[None]:
    """Each operator first shows its watcher its positional arguments, by name, in any mode and thread."""
    # Every call passes through this key, and the collectives have no kernel for it.
    key = _keys().BackendSelect

    def watched(operator: Any, watcher: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
        names = [each.name for each in operator._schema.arguments]

        def call(keys: Any, *arguments: Any, **options: Any) -> Any:
            watcher(dict(zip(names, arguments, strict=False)))
            return operator.redispatch(keys.remove(key), *arguments, **options)

        return call

    with _scoped_library()(namespace, "IMPL") as library:
        for name, watcher in watchers.items():
            operator = getattr(getattr(torch.ops, namespace), name).default
            library.impl(name, watched(operator, watcher), key.name, with_keyset=True)
        yield


def replace_functional_gathers(gather: Callable[[Tensor, Tensor, Any], object]) -> None:
    """For the rest of the process, they call `gather(out, x, group)`, where a group may be given by name."""

    def into(x: Tensor, ranks: int, group: Any, *_: Any, out: Tensor | None = None) -> Tensor:
        rows, *others = x.shape or (1,)
        out = x.new_empty((ranks * rows, *others)) if out is None else out
        gather(out, x.contiguous(), group)
        return out

    def coalesced(tensors: list[Tensor], *others: Any) -> list[Tensor]:
        return [into(x, *others) for x in tensors]

    _libraries.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    for suffix, kernel in (("", into), ("_out", into), ("_coalesced", coalesced)):
        for device in ("CPU", "CUDA"):
            library.impl(f"all_gather_into_tensor{suffix}", kernel, device)


def dispatches_in_python(tensor: Tensor) -> bool:
    return bool(_keys_of()(tensor).has(_keys().Python))


def awaited(value: Any) -> Any:
    """A functional collective's result waits when it is first used."""
    return value.trigger_wait() if isinstance(value, _pending_class()) else value
