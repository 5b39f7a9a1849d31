"""FSDP2's all-gather and reduce-scatter on our collectives, with the matrices in a narrow format.

FSDP2 hands over one flat buffer for all of a module's parameters. It is taken apart here, so that no scale is
shared between parameters, and those that rounding would hurt are not rounded.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState

from narrowgauge import comm
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import FLOAT_DTYPES, check_choice
from narrowgauge.optim.groups import hidden_matrices

__all__ = ["use_narrow_collectives"]


def use_narrow_collectives(
    module: nn.Module, *, all_gather: str | None = "fp8", reduce_scatter: str | None = "fp8"
) -> None:
    """Make every `fully_shard`ed module in `module` communicate through `ng.comm`. Call it on all ranks.

    Only the matrices that `ng.optim.param_groups(module)` gives to Muon are rounded, and their gradients.
    Norms, biases, routers, embeddings and heads cross as they are. It goes by names, so pass the whole model.

    Args:
        all_gather: The wire for weights: "fp8", "mxfp8" or "int8", or None to round nothing.
        reduce_scatter: The same for gradients.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module; got {type(module).__name__}")
    for name, wire in (("all_gather", all_gather), ("reduce_scatter", reduce_scatter)):
        if wire is not None:
            check_choice(name, wire, WIRES)
    sharded = [each for each in module.modules() if isinstance(each, FSDPModule)]
    if not sharded:
        raise ValueError(
            f"module must have been through fully_shard; got a {type(module).__name__} that has not"
        )
    matrices = hidden_matrices(module)
    for each in sharded:
        if (group := each._get_fsdp_state()._fsdp_param_group) is not None:
            parameters = [
                (own, getattr(own._module_info.module, own._module_info.param_name) in matrices)
                for own in group.fsdp_params
            ]
            each.set_custom_all_gather(_AllGather(parameters, all_gather))
            each.set_custom_reduce_scatter(_ReduceScatter(parameters, reduce_scatter))


class _Segment(NamedTuple):
    """One parameter's place in each rank's row of a flat buffer."""

    elements: int
    dtype: torch.dtype  # where these differ, the buffer is of bytes
    is_narrow: bool


class _Collective:
    def __init__(self, parameters: list[tuple[Any, bool]], wire: str | None) -> None:
        """FSDP2's record of each parameter, in its order, and whether that may be rounded."""
        self._parameters, self._wire = parameters, wire

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _run(
        self, collective: Callable[..., Tensor], source: Tensor, target: Tensor, segments: Iterable[_Segment]
    ) -> None:
        """From rows to rows: one call for all that is not rounded, and one for each dtype that is."""
        lanes, end = collections.defaultdict(list), 0
        for elements, dtype, is_narrow in segments:
            size = elements * dtype.itemsize // source.itemsize
            lanes[dtype if is_narrow and dtype in FLOAT_DTYPES else None].append(slice(end, end + size))
            end += size
        # Where the parameters cannot be told apart, rounding could damage any of them.
        if self._wire is None or end != source.shape[1] or set(lanes) == {None}:
            target.copy_(collective(source))
            return
        for lane, places in lanes.items():
            block = 1 if lane is None else WIRES[self._wire].length * lane.itemsize // source.itemsize
            runs = _join(places, block)
            packed = _pack(source, runs, block).view(lane or source.dtype)
            result = collective(packed, wire=None if lane is None else self._wire)
            _unpack(result.view(target.dtype), runs, block, target)


class _AllGather(_Collective, AllGather):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        def gather(x: Tensor, wire: str | None = None) -> Tensor:
            return comm.all_gather(x, group=group, wire=wire)

        # After `reshard_after_forward=n` the weights are already rounded, and backward needs the same ones.
        # A tensor subclass that gathers itself has chosen its own format.
        is_ours = all(
            own.sharded_state == ShardedState.SHARDED
            and not hasattr(own._sharded_local_tensor, "fsdp_pre_all_gather")
            for own, _ in self._parameters
        )
        segments = [
            _segment(own, own.param_dtype or own._sharded_param_data.dtype, is_narrow)
            for own, is_narrow in self._parameters
            if is_ours
        ]
        self._run(gather, input_tensor[None], output_tensor.view(group.size(), -1), segments)


class _ReduceScatter(_Collective, ReduceScatter):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        name, factor = _read(op)

        def reduce(x: Tensor, wire: str | None = None) -> Tensor:
            return comm.reduce_scatter(x, op=name, group=group, wire=wire)

        # FSDP2 leaves out parameters that got no gradient, without saying which. Then the sizes differ.
        segments = [
            _segment(own, input_tensor.dtype, is_narrow)
            for own, is_narrow in self._parameters
            if own.sharded_param.requires_grad
        ]
        self._run(reduce, input_tensor.view(group.size(), -1), output_tensor[None], segments)
        if factor is not None:
            output_tensor.mul_(factor)


def _segment(parameter: Any, dtype: torch.dtype, is_narrow: bool) -> _Segment:
    return _Segment(parameter.padded_sharded_param_size.numel(), dtype, is_narrow)


def _read(op: Any) -> tuple[str, float | None]:
    """Our name for one of torch's reductions, and what to multiply its result by."""
    kind = getattr(op, "op", op)
    if kind == ReduceOp.PREMUL_SUM:
        # Only its pickled form tells the factor.
        return "sum", op.__getstate__()[1]
    if kind not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"gradients must be summed or averaged; got {kind}")
    return "avg" if kind == ReduceOp.AVG else "sum", None


def _join(places: list[slice], block: int) -> list[slice]:
    """Neighbours are copied as one, where the second starts a block anyway."""
    runs = places[:1]
    for place in places[1:]:
        last = runs[-1]
        if last.stop == place.start and (last.stop - last.start) % block == 0:
            runs[-1] = slice(last.start, place.stop)
        else:
            runs.append(place)
    return runs


def _pack(rows: Tensor, runs: list[slice], block: int) -> Tensor:
    """These columns, with zeros after each run up to a whole block."""
    parts = []
    for run in runs:
        parts.append(rows[:, run])
        if padding := (run.start - run.stop) % block:
            parts.append(rows.new_zeros((len(rows), padding)))
    return torch.cat(parts, 1)


def _unpack(packed: Tensor, runs: list[slice], block: int, rows: Tensor) -> None:
    start = 0
    for run in runs:
        size = run.stop - run.start
        rows[:, run] = packed[:, start : start + size]
        start += size + -size % block
