"""A call's allocations and launches, with each address relative to an input, a result or the scratch memory.

A call that does anything else with its tensors, such as a copy, gets no tape.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core import graphs, scratch
from narrowgauge.core.replay import this_thread
from narrowgauge.runtime import launch
from narrowgauge.runtime.compat.eager import empty_on_gpu as allocate
from narrowgauge.runtime.compat.eager import watching_operations
from narrowgauge.runtime.compat.lookup import MissingName, warn_once

# Scratch memory is one allocation. A call that needs more than this is long enough to hide the host.
_MAX_SCRATCH_BYTES = 2**31
_MAX_LAUNCHES = 512  # laying out their temporaries takes quadratic time
# Making a graph takes as long as several plays, so it waits for addresses that keep coming back.
_VISITS_FOR_A_GRAPH = 4
_MAX_PLACEMENTS = 512  # a short graph holds about 120 KB of the GPU's memory


class _Place(NamedTuple):
    buffer: int
    offset: int


class _Pointer(NamedTuple):
    """All that Triton's launcher reads of the tensor behind a TMA descriptor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    # In place of a tensor there is None, and in place of a descriptor its class, dtype and other fields.
    template: list[Any]
    places: list[tuple[int, _Place]]  # by the argument's index

    def arguments(self, starts: Sequence[int]) -> list[Any]:
        arguments = self.template.copy()
        for index, (buffer, offset) in self.places:
            if arguments[index] is None:
                arguments[index] = starts[buffer] + offset
            else:
                kind, dtype, fields = arguments[index]
                arguments[index] = kind(_Pointer(starts[buffer] + offset, dtype), **fields)
        return arguments


@dataclass(eq=False)
class Tape:
    """Buffers are numbered: the inputs, then the results, then the scratch memory."""

    # The shape, strides and dtype of each result, and of the scratch memory.
    layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    launches: list[_Launch]
    gpu: int
    is_forgotten: bool = False

    def play(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Its GPU must be the current one."""
        if launch.is_hooked():
            return None
        buffers = list(itertools.starmap(allocate, self.layouts))
        starts, stream = tuple(map(Tensor.data_ptr, (*inputs, *buffers))), launch.current_stream(self.gpu)
        # A graph cannot be launched into a capture, and the default stream cannot be captured.
        can_use_graph = len(self.launches) > 1 and not (stream and torch.cuda.is_current_stream_capturing())
        if can_use_graph and (graph := _placement(self, starts).visit()) is not None:
            graph.launch(stream)
        else:
            for recorded in self.launches:
                launch.run_compiled(recorded.kernel, recorded.programs, stream, recorded.arguments(starts))
        return buffers[:-1]


class _Placement:
    """A tape's buffers at certain addresses. Step after step, torch's allocator hands out the same few."""

    def __init__(self, tape: Tape, starts: tuple[int, ...]) -> None:
        self._tape, self._starts = tape, starts
        self._visits = 0
        self._graph: graphs.Graph | None = None

    def visit(self) -> graphs.Graph | None:
        self._visits += 1
        if self._visits == _VISITS_FOR_A_GRAPH:
            with contextlib.suppress(graphs.Unsupported):
                self._graph = graphs.Graph(
                    [
                        (call.kernel, call.programs, call.arguments(self._starts))
                        for call in self._tape.launches
                    ]
                )
        return self._graph


_placement = functools.lru_cache(maxsize=_MAX_PLACEMENTS)(_Placement)


class Recorder:
    """Buffers are numbered: the inputs, then the allocations."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs, self._gpu = len(inputs), inputs[0].get_device()
        self._sizes: list[int] = []
        self._launches: list[_Launch] = []
        self._spans = {index: _span(tensor) for index, tensor in enumerate(inputs) if tensor.numel()}
        # From an allocation's address to its buffer. The allocator may give one out again.
        self._allocations: dict[int, int] = {}
        # An address could not be traced to one of two inputs that overlap.
        in_order = sorted(self._spans.values(), key=lambda span: span.start)
        self._is_complete = all(first.stop <= second.start for first, second in itertools.pairwise(in_order))

    def add_operation(self, op: Any, args: Any, result: Any) -> None:
        if op is torch.ops.aten.new_empty.default:
            self._allocations[_storage(result)] = self._inputs + len(self._sizes)
            self._sizes.append(result.nbytes)
        else:
            # Below autograd, a split arrives whole, and so does an op that only may be a view.
            views = result if isinstance(result, list | tuple) else [result]
            self._is_complete &= op.is_view and all(_storage(view) == _storage(args[0]) for view in views)

    def add_launch(self, kernel: Any, programs: int, arguments: Sequence[Any]) -> None:
        template, places = list(arguments), []
        for index, value in enumerate(arguments):
            if isinstance(value, Tensor):
                tensor, template[index] = value, None if value.numel() else 0
            elif isinstance(getattr(value, "base", None), Tensor):
                tensor = value.base
                fields = {name: field for name, field in vars(value).items() if name != "base"}
                template[index] = (type(value), tensor.dtype, fields)
            else:
                continue
            if tensor.numel():
                places.append((index, self._find(tensor)))
        self._launches.append(_Launch(kernel, programs, template, places))

    def finish(self, results: Sequence[Tensor]) -> Tape | None:
        homes = {buffer: _Place(buffer, 0) for buffer in range(self._inputs)}
        for index, result in enumerate(results):
            if result.numel():
                buffer, offset = self._find(result)
                if buffer in homes or offset or result.nbytes != self._sizes[buffer - self._inputs]:
                    return None
                homes[buffer] = _Place(self._inputs + index, 0)
        if not self._is_complete or len(self._launches) > _MAX_LAUNCHES:
            return None
        offsets, scratch_bytes = scratch.lay_out(
            {buffer: life for buffer, life in self._lives().items() if buffer not in homes}
        )
        if scratch_bytes > _MAX_SCRATCH_BYTES:
            return None
        homes |= {buffer: _Place(self._inputs + len(results), offset) for buffer, offset in offsets.items()}
        for recorded in self._launches:
            recorded.places[:] = [
                (index, _Place(homes[buffer].buffer, homes[buffer].offset + offset))
                for index, (buffer, offset) in recorded.places
            ]
        layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in results]
        return Tape([*layouts, ((scratch_bytes,), (1,), torch.uint8)], self._launches, self._gpu)

    def _lives(self) -> dict[int, scratch.Life]:
        """Of each allocation that a launch uses."""
        lives: dict[int, scratch.Life] = {}
        for step, recorded in enumerate(self._launches):
            for _, (buffer, _) in recorded.places:
                if buffer >= self._inputs:
                    first = lives[buffer].first if buffer in lives else step
                    lives[buffer] = scratch.Life(self._sizes[buffer - self._inputs], first, step)
        return lives

    def _find(self, tensor: Tensor) -> _Place:
        address, storage = tensor.data_ptr(), _storage(tensor)
        if storage in self._allocations:
            return _Place(self._allocations[storage], address - storage)
        for buffer, span in self._spans.items():
            if address in span:
                return _Place(buffer, address - span.start)
        self._is_complete = False
        return _Place(0, 0)


def record(
    function: Callable[..., list[Tensor]], arguments: Sequence[Any], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Tape | None]:
    recorder = Recorder(inputs)
    try:
        watching = watching_operations(recorder.add_operation)
    except MissingName as error:
        warn_once(error.path, error.cost)
        return function(*arguments), None
    this_thread.recorder = recorder
    try:
        with watching:
            results = function(*arguments)
    finally:
        this_thread.recorder = None
    return results, recorder.finish(results)


def _span(tensor: Tensor) -> range:
    """The addresses from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
