"""FSDP2's collectives, with the matrices on a narrow wire.

FSDP2 hands over one flat buffer for all of a module's parameters. It is taken apart here, so that no scale is
shared between parameters, and those that rounding would hurt are not rounded.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp

from narrowgauge import comm
from narrowgauge.comm.wire import WIRES
from narrowgauge.core.errors import FLOAT_DTYPES, check_choice
from narrowgauge.integrations.fsdp.sharding import sharded_modules
from narrowgauge.optim.groups import hidden_matrices
from narrowgauge.runtime.compat.fsdp import ParamGroup, Shard, param_groups, premul_factor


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
    for name, wire in (("all_gather", all_gather), ("reduce_scatter", reduce_scatter)):
        if wire is not None:
            check_choice(name, wire, WIRES)
    sharded = sharded_modules(module)
    matrices = hidden_matrices(module)
    cost = "use_narrow_collectives does nothing: FSDP2 keeps torch's own collectives, at full width"
    for group in param_groups(sharded, cost=cost):
        is_narrow = [parameter in matrices for parameter in group.parameters()]
        group.set_collectives(
            _AllGather(group, is_narrow, all_gather), _ReduceScatter(group, is_narrow, reduce_scatter)
        )


class _Collective:
    """Has the methods of FSDP2's `Comm`, which is private."""

    def __init__(self, params: ParamGroup, is_narrow: list[bool], wire: str | None) -> None:
        self._params, self._is_narrow, self._wire = params, is_narrow, wire

    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def _run(
        self, collective: Callable[..., Tensor], source: Tensor, target: Tensor, layout: Iterable[Shard]
    ) -> None:
        """From rows to rows: one call for all that is not rounded, and one for each dtype that is."""
        buckets, end = collections.defaultdict(list), 0
        for shard in layout:
            size = shard.elements * shard.dtype.itemsize // source.itemsize
            is_narrow = self._is_narrow[shard.position] and shard.dtype in FLOAT_DTYPES
            buckets[shard.dtype if is_narrow else None].append(slice(end, end + size))
            end += size
        # Where the parameters cannot be told apart, rounding could damage any of them.
        if self._wire is None or end != source.shape[1] or set(buckets) == {None}:
            target.copy_(collective(source))
            return
        for dtype, places in buckets.items():
            block = 1 if dtype is None else WIRES[self._wire].length * dtype.itemsize // source.itemsize
            runs = _join(places, block)
            packed = _pack(source, runs, block).view(dtype or source.dtype)
            result = collective(packed, wire=None if dtype is None else self._wire)
            _unpack(result.view(target.dtype), runs, block, target)


class _AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> None:
        def gather(x: Tensor, wire: str | None = None) -> Tensor:
            return comm.all_gather(x, group=group, wire=wire)

        # A second gather has no layout, so it is not rounded again: backward needs forward's weights.
        layout = self._params.all_gather_layout()
        self._run(gather, input_tensor[None], output_tensor.view(group.size(), -1), layout)


class _ReduceScatter(_Collective):
    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        name, factor = _parse_reduce_op(op)

        def reduce(x: Tensor, wire: str | None = None) -> Tensor:
            return comm.reduce_scatter(x, op=name, group=group, wire=wire)

        layout = self._params.reduce_scatter_layout(input_tensor.dtype)
        self._run(reduce, input_tensor.view(group.size(), -1), output_tensor[None], layout)
        if factor is not None:
            output_tensor.mul_(factor)


def _parse_reduce_op(op: Any) -> tuple[str, float | None]:
    """Our name for one of torch's reductions, and what to multiply its result by."""
    kind = getattr(op, "op", op)
    if kind == ReduceOp.PREMUL_SUM:
        return "sum", premul_factor(op)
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
