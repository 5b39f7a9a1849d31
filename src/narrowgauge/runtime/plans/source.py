"""From a trace to straight-line Python: guards, then arithmetic, allocations and launches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge.runtime import context
from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.plans.symbols import OPERATIONS, Guard, Refused, Symbol
from narrowgauge.runtime.plans.tensors import Buffer, Shape, StandIn
from narrowgauge.runtime.plans.trace import HostCall, Opaque, Send, Trace, leaves

MISS = object()  # what a plan returns, having done nothing, for a call that fails its guards
_OPPOSITES = {"<": ">=", ">=": "<", "==": "!=", "!=": "=="}


def write(trace: Trace, function: Callable[..., Any]) -> str:
    """The source of `replay(arguments)`, whose globals are the trace's namespace."""
    writer = _Writer(trace)
    guards = writer.guards()
    if trace.refusal is None:
        try:
            body = writer.body()
        except Refused as error:
            trace.refusal = str(error)
    if trace.refusal is not None:
        body = [f"return {trace.constant(function)}(*arguments)"]
    lines = ["try:", *_indented(guards), "except Exception:", "    return MISS", *body]
    trace.namespace["MISS"] = MISS
    return "\n".join(["def replay(arguments):", *_indented(lines)])


class _Writer:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._constant = trace, trace.constant
        self._lines: list[str] = []
        # Each expression is computed once, and what a guard found equal to another is not used again.
        self._variables: dict[str, str] = {}
        self._equals: dict[str, str | int] = {}
        self._written: dict[int, str | int] = {}
        self._allocated: dict[Buffer, list[str]] = {}  # with the variables that hold each
        self._views: dict[int, str] = {}

    def guards(self) -> list[str]:
        trace = self._trace
        names = ", ".join(each.buffer.name for each in trace.inputs.values())
        check = self._constant(trace.check_kinds)
        self._lines = [*trace.unpacking, f"if not {check}({names}): return MISS"]
        for call, answer in trace.assumptions.items():
            self._lines.append(f"if {self._call(call)} != {self._constant(answer)}: return MISS")
        self._lines += trace.sizes
        # Equal sizes come first, since they spare later guards.
        for guard in sorted(trace.table.guards, key=lambda guard: not _equates_leaves(guard)):
            self._guard(guard)
        return list(dict.fromkeys(self._lines))

    def body(self) -> list[str]:
        trace, gpu, self._lines = self._trace, self._trace.device.index, []
        if any(type(step) is Send for step in trace.steps):
            self._lines.append(f"stream = {self._constant(eager.current_stream)}({gpu})")
            self._lines.append(f"is_watched = {self._constant(context.is_watched)}()")
        for name, buffers in trace.consumed.items():
            self._lines.append(f"{name}.clear()")
            self._allocated |= {buffer: [buffer.name] for buffer in buffers}
        used = [_buffers(step.arguments) for step in trace.steps]
        last_use = {
            buffer: index for index, each in enumerate([*used, _buffers(trace.result)]) for buffer in each
        }
        for index, step in enumerate(trace.steps):
            for buffer in used[index]:
                self._allocate(buffer)
            self._lines += self._send(step) if isinstance(step, Send) else [self._call(step)]
            for buffer in used[index]:
                if buffer in self._allocated and last_use[buffer] == index:
                    self._lines.append(f"del {', '.join(self._allocated[buffer])}")
        self._lines.append(f"return {self._value(trace.result)}")
        if gpu is None or not (trace.steps or self._allocated):
            return self._lines
        enter, leave = self._constant(context.enter_gpu), self._constant(torch.cuda.set_device)
        restore = f"    if previous is not None: {leave}(previous)"
        return [f"previous = {enter}({gpu})", "try:", *_indented(self._lines), "finally:", restore]

    def _guard(self, guard: Guard) -> None:
        a, b = self._number(guard.left), self._number(guard.right)
        if a == b or type(a) is type(b) is int:
            return
        self._lines.append(f"if {a} {_OPPOSITES[guard.comparison]} {b}: return MISS")
        if guard.comparison == "==":
            a, b = (b, a) if type(a) is int else (a, b)
            self._equals[str(a)] = b
            self._written.clear()

    def _number(self, x: int | Symbol) -> str | int:
        """A variable that holds it, or its value if the guards allow only one."""
        if type(x) is not Symbol or x.table is not self._trace.table:
            return int(x)
        if x.number not in self._written:
            found = self._expression(x.operation, [self._number(each) for each in x.operands])
            if isinstance(found, str) and not found.isidentifier():
                if found not in self._variables:
                    self._variables[found] = f"v{len(self._variables)}"
                    self._lines.append(f"{self._variables[found]} = {found}")
                found = self._variables[found]
            while found in self._equals:
                found = self._equals[found]
            self._written[x.number] = found
        return self._written[x.number]

    def _expression(self, operation: str, operands: list[Any]) -> str | int:
        if not operands:
            return operation
        known = [x for x in operands if type(x) is int]
        if len(known) == len(operands):
            return OPERATIONS[operation](*operands)
        if operation == "*":
            factors, coefficient = sorted(x for x in operands if type(x) is str), OPERATIONS["*"](*known)
            return " * ".join(factors if coefficient == 1 else [*factors, str(coefficient)])
        a, b = operands
        if operation in ("min", "max"):
            return f"{a} if {a} {'<' if operation == 'min' else '>'} {b} else {b}"
        return f"{a} {operation} {b}"

    def _value(self, x: Any) -> str:
        if type(x) is StandIn:
            return self._tensor(x)
        if type(x) in (Symbol, int):
            return str(self._number(x))
        if type(x) is Opaque:
            return x.variable
        if type(x) is not list and not any(type(leaf) in (StandIn, Symbol) for leaf in leaves(x)):
            return self._constant(torch.Size(x) if type(x) is Shape else x)
        kind = self._constant(torch.Size if type(x) is Shape else type(x))
        if dataclasses.is_dataclass(x):
            fields = [f"{f.name}={self._value(getattr(x, f.name))}" for f in dataclasses.fields(x) if f.init]
            return f"{kind}({', '.join(fields)})"
        if isinstance(x, dict):
            raise Refused("it returns tensors or sizes in a dict")
        items = "".join(f"{self._value(each)}, " for each in x)
        if type(x) in (list, tuple):
            return f"[{items}]" if type(x) is list else f"({items})"
        # This is all that a NamedTuple's own constructor does.
        return (
            f"{kind}(({items}))" if type(x) is Shape else f"{self._constant(_new_tuple)}({kind}, ({items}))"
        )

    def _call(self, call: HostCall) -> str:
        source = f"{self._constant(call.function)}({', '.join(map(self._value, call.arguments))})"
        return source if call.result is None else f"{call.result.variable} = {source}"

    def _send(self, step: Send) -> list[str]:
        call = step.driver_call
        for x in leaves(step.arguments):
            if isinstance(x, Tensor) and type(x) is not StandIn:
                self._constant(x)  # which keeps it at its address
        values = [
            self._call(HostCall(*x)) if isinstance(x, tuple) else self._value(x) for x in call.parameters
        ]
        grid = f"{self._value(step.launched.programs)}, {self._constant(call.block)}, stream"
        return [
            f"{self._constant(call.send)}({self._constant(call.pack)}({grid}, {', '.join(values)}))",
            f"if is_watched: {self._call(HostCall(context.report, (step.launched,)))}",
        ]

    def _allocate(self, buffer: Buffer) -> None:
        if not buffer.is_new or buffer in self._allocated:
            return
        x, allocate = buffer.whole, eager.empty_on_gpu
        # In deterministic mode torch fills new memory, and the quick way does not.
        if x.device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
            allocate = functools.partial(_empty, x.device)
        self._lines.append(
            f"{buffer.name} = {self._call(HostCall(allocate, (tuple(x.shape), x.strides, x.dtype)))}"
        )
        self._allocated[buffer] = [buffer.name]

    def _tensor(self, x: StandIn) -> str:
        buffer = x.buffer
        self._allocate(buffer)
        if x is buffer.whole:
            return buffer.name
        if id(x) not in self._views:
            layout = ", ".join(map(self._value, (tuple(x.shape), x.strides, x.first_element)))
            if x.dtype == buffer.whole.dtype:
                view = f"{buffer.name}.as_strided({layout})"
            elif x.itemsize != buffer.whole.itemsize:
                view = f"{self._constant(_reinterpret)}({buffer.name}, {self._constant(x.dtype)}, {layout})"
            else:
                view = f"{buffer.name}.view({self._constant(x.dtype)})"
                if x.shape is not buffer.whole.shape:
                    view += f".as_strided({layout})"
            self._views[id(x)] = f"view{len(self._views)}"
            self._lines.append(f"{self._views[id(x)]} = {view}")
            self._allocated.get(buffer, []).append(self._views[id(x)])
        return self._views[id(x)]


_new_tuple = tuple.__new__


def _equates_leaves(guard: Guard) -> bool:
    return guard.comparison == "==" and not any(type(x) is Symbol and x.operands for x in guard[1:])


def _buffers(values: Any) -> list[Buffer]:
    return list(dict.fromkeys(x.buffer for x in leaves(values) if type(x) is StandIn))


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _empty(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _reinterpret(
    x: Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    return x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), offset, shape, strides)
