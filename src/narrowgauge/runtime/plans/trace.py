"""Running a function on stand-ins, to learn what it assumes and what it would allocate and launch."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from narrowgauge.runtime.compat import eager
from narrowgauge.runtime.context import Launched, this_thread
from narrowgauge.runtime.plans.symbols import Guard, Refused, Symbol, Table, is_late
from narrowgauge.runtime.plans.tensors import ALIGNMENT, Buffer, Shape, Sizes, StandIn

if TYPE_CHECKING:
    from narrowgauge.runtime.compat.launcher import DriverCall

T = TypeVar("T")
_MAX_STEPS = 2048
# What may be asked of the real tensors that a function reaches by itself, such as a group's workspace.
_READS = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}


class HostCall(NamedTuple):
    """A step whose stand-ins and symbols are made real for it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: "Opaque | None" = None


class Opaque:
    """What a step will return. Each call of one of its methods is a step too."""

    def __init__(self, variable: str) -> None:
        self.variable = variable

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: this_thread.trace.operate(_call_method, self, method, *arguments)


def _call_method(target: object, method: str, *arguments: Any) -> None:
    getattr(target, method)(*arguments)


class Send(NamedTuple):
    """A launch that goes straight to the driver."""

    driver_call: "DriverCall"
    launched: Launched
    arguments: tuple[Any, ...]  # the kernel's, for the tensors among them


class Consumed(list[Any]):
    """An argument that the function empties, so that each of its tensors is freed after its last use."""


def refuse(reason: str) -> None:
    """The call that is being traced, if any, gets no plan. Planned functions inside it still get theirs."""
    if not torch.compiler.is_compiling() and this_thread.trace is not None:
        raise Refused(reason)


def assume(read: Callable[..., T], *arguments: Any) -> T:
    """`read(*arguments)`, for state that may change. A plan serves only while the answer is the same."""
    answer = read(*arguments)
    if not torch.compiler.is_compiling() and this_thread.trace is not None:
        this_thread.trace.assumptions[HostCall(read, arguments)] = answer
    return answer


def opaque(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, which a plan calls as it is, on real tensors, and does not look into.

    It may fill its arguments. What it returns lives to the plan's end, and its methods must return nothing.
    """
    if (trace := this_thread.trace) is None:
        return function(*arguments)
    result = Opaque(f"opaque{len(trace.steps)}")
    trace.operate(function, *arguments, result=result)
    return cast(T, result)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    elif dataclasses.is_dataclass(type(value)) and type(value) is not Symbol:
        yield from leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield value


class Trace(TorchFunctionMode):
    """It reads the arguments' layouts when it is made, and keeps none of them."""

    def __init__(self, arguments: tuple[Any, ...], device: torch.device) -> None:
        super().__init__()
        self.device, self.table = device, Table()
        # The Python that takes a call's arguments apart, and the objects that it names.
        self.unpacking: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.inputs: dict[int, StandIn] = {}
        self._tensors: list[Tensor] = []
        self.sizes: list[str] = []
        self.consumed: dict[str, list[Buffer]] = {}
        self.assumptions: dict[HostCall, Any] = {HostCall(torch.is_grad_enabled, ()): torch.is_grad_enabled()}
        if torch.is_autocast_enabled(device.type):
            self.assumptions[HostCall(torch.get_autocast_dtype, (device.type,))] = torch.get_autocast_dtype(
                device.type
            )
        self.steps: list[HostCall | Send] = []
        self.result: Any = None
        self.refusal: str | None = None
        self._stream = self._current_stream()
        self._stand_ins = self._bind(arguments, "arguments")
        self.check_kinds = eager.guard_kinds(self._tensors).check
        self._tensors.clear()

    def run(self, function: Callable[..., Any]) -> None:
        this_thread.trace = self
        try:
            with self:
                if not eager.has_function_mode():
                    raise Refused("torch's function modes are disabled")
                self.result = function(*self._stand_ins)
            self._check_gradients(
                [x for x in leaves(self.result) if type(x) is StandIn and x.buffer.whole is not x]
            )
        except Exception as error:
            self.refusal = str(error) if type(error) is Refused else f"tracing it raised {error!r}"
        finally:
            this_thread.trace, self.table.is_open = None, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not any(type(x) is StandIn for x in leaves((args, kwargs))):
            if name in _READS or function is torch.device:
                return function(*args, **kwargs)
        elif args and type(args[0]) is StandIn and name in vars(StandIn):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name == "__get__":
            name = function.__self__.__name__
        raise Refused(f"it uses torch's {name}")

    def constant(self, value: object) -> str:
        self.namespace[name := f"k{id(value):x}"] = value
        return name

    def allocate(self, like: StandIn, dtype: torch.dtype, shape: Sizes, strides: Sizes) -> StandIn:
        if like.device != self.device or not isinstance(dtype, torch.dtype) or any(n < 0 for n in shape):
            raise Refused("it allocates on a second device, or what torch would not")
        name = f"new{len(self.table.symbols)}"
        address = self.table.leaf(f"{name}.data_ptr()", ALIGNMENT, multiple=ALIGNMENT, is_late=True)
        return StandIn(Buffer(name, address, 0, is_new=True), like, dtype, shape, strides, 0)

    def operate(self, function: Callable[..., Any], *arguments: Any, result: Opaque | None = None) -> None:
        self._check_gradients(leaves(arguments))
        self.add(HostCall(function, arguments, result))

    def add(self, step: HostCall | Send) -> None:
        if len(self.steps) == _MAX_STEPS:
            raise Refused(f"it has more than {_MAX_STEPS} steps")
        if self._current_stream() != self._stream:
            raise Refused("it changes streams")
        # A temporary is freed after the last step that takes it as a tensor.
        if type(step) is HostCall and any(map(is_late, leaves(step.arguments))):
            raise Refused("it passes the address of a new tensor as a number")
        self.steps.append(step)

    def _check_gradients(self, values: Iterable[object]) -> None:
        if torch.is_grad_enabled() and any(type(x) is StandIn and x.requires_grad for x in values):
            raise Refused("autograd must see what it does")

    def _current_stream(self) -> int:
        return eager.current_stream(self.device.index) if self.device.type == "cuda" else 0

    def _bind(self, value: Any, name: str) -> Any:
        """The argument with stand-ins and symbols in it."""
        if isinstance(value, Tensor):
            if id(value) not in self.inputs:
                self.inputs[id(value)] = self._stand_in(value, name)
            else:
                self.unpacking.append(f"if {name} is not {self.inputs[id(value)].buffer.name}: return MISS")
            return self.inputs[id(value)]
        kind = self.constant(type(value))
        if not isinstance(value, tuple | list):
            same = self.constant(value)
            other = "" if value is None else f" and (type({name}) is not {kind} or {name} != {same})"
            self.unpacking.append(f"if {name} is not {same}{other}: return MISS")
            return value
        names = [f"{name}_{index}" for index in range(len(value))]
        self.unpacking.append(f"if type({name}) is not {kind} or len({name}) != {len(value)}: return MISS")
        self.unpacking.append(f"[{', '.join(names)}] = {name}")
        if type(value) is torch.Size:
            return Shape(map(self._size, names, value))
        bound = getattr(value, "_make", type(value))(map(self._bind, value, names))
        if type(value) is Consumed:
            self.consumed[name] = [each.buffer for each in bound if each is not None]
        return bound

    def _size(self, name: str, value: int) -> Any:
        """An empty tensor takes other paths than the rest, so it gets its own plan."""
        size = self.table.leaf(name, value, low=min(value, 1))
        self.table.guards.append(Guard("!=" if value else "==", size, 0))
        return size if value else 0

    def _stand_in(self, tensor: Tensor, name: str) -> StandIn:
        dims, table = range(tensor.dim()), self.table
        shape = [self._size(f"{name}_size{dim}", tensor.shape[dim]) for dim in dims]
        strides = [table.leaf(f"{name}_stride{dim}", tensor.stride(dim)) for dim in dims]
        self.sizes.append(f"[{', '.join(f'{name}_size{dim}' for dim in dims)}] = {name}.shape")
        self.sizes.append(f"[{', '.join(f'{name}_stride{dim}' for dim in dims)}] = {name}.stride()")
        # Where a tensor is dense, its strides are products of its sizes, and need no guards of their own.
        run: Any = 1
        for dim in sorted(dims, key=lambda dim: (tensor.stride(dim), -dim)):
            if strides[dim].value == getattr(run, "value", run):
                table.guards.append(Guard("==", strides[dim], run))
                strides[dim], run = run, run * max(shape[dim], 1)
        address = table.leaf(f"{name}.data_ptr()", tensor.data_ptr())
        offset = table.leaf(f"{name}.storage_offset()", int(tensor.storage_offset()))
        self._tensors.append(tensor)
        return StandIn(Buffer(name, address, offset, is_new=False), tensor, tensor.dtype, shape, strides, 0)
