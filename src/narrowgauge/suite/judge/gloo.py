"""What NCCL does and gloo does not, so that where gloo stands in, a right answer is not blamed for it.

Each function is built on the collective of the same name, which is then what the judge reports.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from narrowgauge.comm import traffic
from narrowgauge.comm.views import as_flat
from narrowgauge.runtime.compat.dispatcher import replace_functional_gathers
from narrowgauge.runtime.compat.distributed import all_gather_single, group_named

# Takes torch's own function and a call's arguments by name, and returns its work if it is asynchronous.
_StandIn = Callable[[Callable[..., Any], dict[str, Any]], Any]


class _Finishing:
    """Works whose end also moves what arrived to where the caller wants it."""

    def __init__(self, works: list[Any], finish: Callable[[], object] = lambda: None) -> None:
        self._works, self._finish = works, finish
        _unfinished.add(self)

    def wait(self, *arguments: Any, **options: Any) -> bool:
        # gloo's sends and receives can be waited for only once.
        if self in _unfinished:
            for work in self._works:
                work.wait(*arguments, **options)
            with torch.no_grad():
                self._finish()
            _unfinished.remove(self)
        return True

    def is_completed(self) -> bool:
        """gloo's sends and receives never complete unless they are waited for."""
        return self.wait()

    def get_future(self) -> torch.futures.Future[None]:
        future: torch.futures.Future[None] = torch.futures.Future()
        self.wait()
        future.set_result(None)
        return future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._works[0], name)


# gloo cancels a send whose work is dropped.
_unfinished: set[_Finishing] = set()


def install() -> None:
    """Before a solution is imported, since it may import these by name."""
    stand_ins: dict[str, _StandIn] = {
        **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), _gather_flat),
        **dict.fromkeys(("reduce_scatter_tensor", "reduce_scatter_single"), _reduce_scatter_flat),
        **{"all_gather": _gather_unequal, "all_to_all": _swap_lists, "reduce": _reduce},
        **{"isend": _send_from_host, "irecv": _receive_on_host, "batch_isend_irecv": _batch},
        **dict.fromkeys(("broadcast", "gather", "scatter", "all_to_all_single"), _move_fp8),
    }
    for name, stand_in in stand_ins.items():
        if hasattr(dist, name):
            replacement = _on_gloo(getattr(dist, name), stand_in)
            for module in (dist, distributed_c10d):
                setattr(module, name, replacement)
    replace_functional_gathers(_gather_now)


def _gather_now(out: Tensor, x: Tensor, group: dist.ProcessGroup | str) -> None:
    """Compiled code and DTensors take gloo's coalesced all-gather, which crashes on a GPU's tensors."""
    all_gather_single(_bytes(out), _bytes(x), group=group_named(group) if isinstance(group, str) else group)


def _on_gloo(function: Callable[..., Any], stand_in: _StandIn) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def replacement(*arguments: Any, **options: Any) -> Any:
        # Dynamo turns torch's own function into a functional collective.
        if torch.compiler.is_compiling():
            return function(*arguments, **options)
        given = signature.bind(*arguments, **options).arguments
        group = given.get("group")
        # An int stands for a group that this rank is not in.
        if isinstance(group, int) or dist.get_backend(group) != "gloo":
            return function(*arguments, **options)
        return stand_in(function, given)

    return replacement


def _then(work: Any, finish: Callable[[], object]) -> Any:
    if work is not None:
        return _Finishing([work], finish)
    with torch.no_grad():
        finish()
    return None


def _bytes(x: Tensor) -> Tensor:
    """A view, if x is contiguous. gloo does not know every dtype."""
    return as_flat(x.detach().contiguous(), torch.uint8)


def _unpack(targets: list[Tensor], pieces: Iterable[Tensor]) -> None:
    for target, piece in zip(targets, pieces, strict=True):
        target.copy_(piece[: target.nbytes].clone().view(target.dtype).view(target.shape))


def _move_fp8(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    def known(x: Any) -> Any:
        if isinstance(x, list) and any(map(torch.is_tensor, x)):
            return [*map(known, x)]
        return x.view(torch.uint8) if torch.is_tensor(x) and x.is_floating_point() and x.itemsize == 1 else x

    return function(**{name: known(value) for name, value in given.items()})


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
    targets, x = given["tensor_list"], given["tensor"]
    if _are_mixed([*targets, x]):
        return function(**given)
    if all(each.shape == x.shape for each in targets):
        return _move_fp8(function, given)
    if x.nbytes != (needed := targets[dist.get_rank(given.get("group"))].nbytes):
        raise ValueError(f"all_gather's tensor has {x.nbytes} bytes, but its place in the list has {needed}")
    padded = torch.nn.functional.pad(_bytes(x), (0, max(each.nbytes for each in targets) - x.nbytes))
    pieces = [torch.empty_like(padded) for _ in targets]
    # NCCL would not send the padding.
    count = traffic.counted(lambda: traffic.bytes_leaving("all_gather", x.nbytes, len(targets)))
    work = count(lambda: function(**given | {"tensor_list": pieces, "tensor": padded}))()
    return _then(work, lambda: _unpack(targets, pieces))


def _swap_lists(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    if _are_mixed([*given["output_tensor_list"], *given["input_tensor_list"]]):
        return function(**given)
    targets, sources = given.pop("output_tensor_list"), given.pop("input_tensor_list")
    arriving, leaving = ([x.nbytes for x in each] for each in (targets, sources))
    sent = torch.cat([*map(_bytes, sources)])
    arrived = sent.new_empty(sum(arriving))
    work = dist.all_to_all_single(arrived, sent, arriving, leaving, **given)
    return _then(work, lambda: _unpack(targets, arrived.split(arriving)))


def _are_mixed(tensors: list[Tensor]) -> bool:
    """torch refuses that on any back end, but would not see it in their bytes."""
    return len({x.dtype.to_real() for x in tensors}) > 1


def _reduce(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """gloo leaves partial sums on the other ranks."""
    if given.get("dst") is None:
        is_root = dist.get_rank(given.get("group")) == given.get("group_dst")
    else:
        is_root = dist.get_rank() == given["dst"]
    return function(**given if is_root else given | {"tensor": given["tensor"].detach().clone()})


def _send_from_host(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    return _then(function(**given | {"tensor": given["tensor"].detach().cpu()}), lambda: None)


def _receive_on_host(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    target = given["tensor"]
    host = target.detach() if target.is_cpu else torch.empty_like(target, device="cpu")
    return _then(function(**given | {"tensor": host}), lambda: target.is_cpu or target.copy_(host))


def _batch(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """On NCCL a rank can send to itself, and one work stands for the whole batch."""
    transfers, rank = given["p2p_op_list"], dist.get_rank()
    sources, targets = (
        [each.tensor for each in transfers if each.peer == rank and each.op is op]
        for op in (dist.isend, dist.irecv)
    )
    if (sent := [x.nbytes for x in sources]) != (received := [x.nbytes for x in targets]):
        raise ValueError(f"a rank's sends to itself have {sent} bytes, but its receives have {received}")
    with torch.no_grad():
        _unpack(targets, map(_bytes, sources))
    others = [each for each in transfers if each.peer != rank]
    return [_Finishing([] if sources and not others else function(others))] * len(transfers)
