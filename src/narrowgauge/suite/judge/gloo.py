"""What NCCL does and gloo does not, so that where gloo stands in, a right answer is not blamed for it.

Each function is built on the collective of the same name, which is then what the judge reports.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

# Takes torch's own function and a call's arguments by name, and returns its work if it is asynchronous.
_StandIn = Callable[[Callable[..., Any], dict[str, Any]], Any]


class _Finishing:
    """A work whose `wait` also moves what arrived to where the caller wants it."""

    def __init__(self, work: Any, finish: Callable[[], object]) -> None:
        self._work, self._finish, self._is_done = work, finish, False

    def wait(self, *arguments: Any, **options: Any) -> bool:
        # gloo's sends and receives can be waited for only once.
        if not self._is_done:
            self._work.wait(*arguments, **options)
            with torch.no_grad():
                self._finish()
            self._is_done = True
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def install() -> None:
    """Before a solution is imported, since it may import these by name."""
    stand_ins: dict[str, _StandIn] = {
        **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), _gather_flat),
        **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), _reduce_scatter_flat),
        **{"all_gather": _gather_unequal, "all_to_all": _swap_lists, "reduce": _reduce},
        **{"isend": _send_from_host, "irecv": _receive_on_host},
    }
    for name, stand_in in stand_ins.items():
        if hasattr(dist, name):
            replacement = _on_gloo(getattr(dist, name), stand_in)
            for module in (dist, distributed_c10d):
                setattr(module, name, replacement)


def _on_gloo(function: Callable[..., Any], stand_in: _StandIn) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def replacement(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        group = given.get("group")
        # An int stands for a group that this rank is not in.
        if isinstance(group, int) or dist.get_backend(group) != "gloo":
            return function(*arguments, **options)
        return stand_in(function, given)

    return replacement


def _then(work: Any, finish: Callable[[], object]) -> Any:
    if work is not None:
        return _Finishing(work, finish)
    with torch.no_grad():
        finish()
    return None


def _bytes(x: Tensor) -> Tensor:
    """A view, if x is contiguous. gloo does not know every dtype."""
    return x.detach().contiguous().view(-1).view(torch.uint8)


def _unpack(targets: list[Tensor], pieces: Any) -> None:
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece[: target.nbytes].clone().view(target.dtype).view(target.shape))


def _gather_flat(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """NCCL takes any shapes with the right numbers of elements."""
    out, x = given["output_tensor"], given["input_tensor"]
    if not out.is_contiguous() or out.dtype != x.dtype:
        return function(**given)
    return function(**given | {"output_tensor": _bytes(out), "input_tensor": _bytes(x)})


def _reduce_scatter_flat(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    tensors = {name: given[name] for name in ("output", "input")}
    if not all(x.is_contiguous() for x in tensors.values()):
        return function(**given)
    return function(**given | {name: x.view(-1) for name, x in tensors.items()})


def _gather_unequal(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    targets, own = given["tensor_list"], _bytes(given["tensor"])
    if len(own) != (needed := targets[dist.get_rank(given.get("group"))].nbytes):
        raise ValueError(f"all_gather's tensor has {len(own)} bytes, but its place in the list has {needed}")
    padded = torch.nn.functional.pad(own, (0, max(each.nbytes for each in targets) - len(own)))
    pieces = [torch.empty_like(padded) for _ in targets]
    work = function(**given | {"tensor_list": pieces, "tensor": padded})
    return _then(work, lambda: _unpack(targets, pieces))


def _swap_lists(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    targets, sources = given.pop("output_tensor_list"), given.pop("input_tensor_list")
    arriving, leaving = ([math.prod(x.shape) * x.itemsize for x in each] for each in (targets, sources))
    sent = torch.cat([*map(_bytes, sources)])
    arrived = sent.new_empty(sum(arriving))
    work = dist.all_to_all_single(arrived, sent, arriving, leaving, **given)
    return _then(work, lambda: _unpack(targets, arrived.split(arriving)))


def _reduce(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """gloo leaves partial sums on the other ranks."""
    by_place = given.get("dst") is None
    is_root = dist.get_rank(given.get("group") if by_place else None) == given.get(
        "group_dst" if by_place else "dst"
    )
    return function(**given if is_root else given | {"tensor": given["tensor"].detach().clone()})


def _send_from_host(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    return _then(function(**given | {"tensor": given["tensor"].detach().cpu()}), lambda: None)


def _receive_on_host(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    target = given["tensor"]
    host = target.detach() if target.is_cpu else torch.empty_like(target, device="cpu")
    return _then(function(**given | {"tensor": host}), lambda: target.is_cpu or target.copy_(host))
