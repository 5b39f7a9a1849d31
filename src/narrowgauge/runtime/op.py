"""One decorator, which makes a function of named records into an operation that all of torch can take.

A plain eager call replays a launch plan. Under a compiler, a mode or a tensor subclass it is a custom op.
Its schema comes from the records' annotations, and its fake is the function itself, with no kernels.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch.library import CustomOpDef

from narrowgauge.runtime.compat.eager import is_recomputing, release_saved_tensors
from narrowgauge.runtime.plans import Consumed, planned
from narrowgauge.runtime.tracing import differentiate_first_result, is_traced, refuse_transforms

# The back end of a fake: it allocates as the others do, and launches nothing.
SHAPES_ONLY = "shapes only"
_SCHEMA_TYPES: dict[Any, str] = {
    **{Tensor: "Tensor", Tensor | None: "Tensor?", list[Tensor]: "Tensor[]", torch.dtype: "ScalarType"},
    **{int: "SymInt", bool: "bool", float: "float", float | None: "float?", str: "str", str | None: "str?"},
}


class _Record:
    """A NamedTuple or a dataclass, which may hold others, as a flat list."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._fields: list[tuple[str, _Record | None]] = []
        self.types: dict[str, Any] = {}
        for name, hint in get_type_hints(kind).items():
            if hint is dataclasses.KW_ONLY:
                continue
            inner = _Record(hint) if hasattr(hint, "_fields") or dataclasses.is_dataclass(hint) else None
            self._fields.append((name, inner))
            self.types |= (
                {f"{name}_{key}": each for key, each in inner.types.items()} if inner else {name: hint}
            )

    def flatten(self, record: Any) -> list[Any]:
        values = []
        for name, inner in self._fields:
            values += [getattr(record, name)] if inner is None else inner.flatten(getattr(record, name))
        return values

    def build(self, values: Iterator[Any]) -> Any:
        return self._kind(
            **{name: inner.build(values) if inner else next(values) for name, inner in self._fields}
        )

    def schema(self, *, is_optional: bool = False) -> list[str]:
        hints = {
            name: Tensor | None if is_optional and hint is Tensor else hint
            for name, hint in self.types.items()
        }
        return [f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in hints.items()]


class _Gradient(NamedTuple):
    """A stack's gradient is in the stack's own layout, or autograd would copy it."""

    shape: torch.Size
    dtype: torch.dtype
    is_transposed: bool

    def allocate(self, like: Tensor) -> Tensor:
        if not self.is_transposed:
            return like.new_empty(self.shape, dtype=self.dtype)
        return like.new_empty((self.shape[0], self.shape[2], self.shape[1]), dtype=self.dtype).mT


class Gradients:
    """Each input's gradient, by its name: None, or a tensor that is allocated when first asked for."""

    def __init__(self, like: Tensor, wanted: Any) -> None:
        self._like, self.wanted = like, wanted  # the inputs' record, with None for those that need none

    def __getattr__(self, name: str) -> Any:
        layout = getattr(self.wanted, name)
        gradient = vars(self)[name] = None if layout is None else _Gradient(*layout).allocate(self._like)
        return gradient

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


class Postponed(NamedTuple):
    """An output that is yet to be filled, by the operation's `ending(out, *arguments)`."""

    out: Tensor
    arguments: tuple[Any, ...]


class Operation:
    """`forward(inputs, options)`, for a flat record of tensors and a record of options that has a `backend`.

    Only the last of the inputs may be a list. An operation without a derivative returns a record of tensors.
    One with a derivative returns its output and a record of dense tensors to save, and has
    `backward(grad, inputs, saved, grads, options)`, which fills those of `grads` that are not None. If the
    saved record is a dataclass, deleting a field frees its tensors, unless the graph is retained.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        keeps: Callable[..., Any],
        cached: Callable[..., Any] | None,
    ) -> None:
        self._name, self._forward, self._keeps, self._cached = name, forward, keeps, cached
        hints = get_type_hints(forward)
        self._kind = hints["inputs"]
        self._inputs, self._options = _Record(hints["inputs"]), _Record(hints["options"])
        self._is_differentiable = get_origin(hints["return"]) is tuple
        self._results = _Record(get_args(hints["return"])[1] if self._is_differentiable else hints["return"])
        self._has_list = list[Tensor] in self._inputs.types.values()
        self._planned_forward = planned(self._run_forward)
        self._planned_backward = planned(self._run_backward)
        self._ending: Callable[..., None] | None = None
        self.overloads: list[Any] = []
        schema = [*self._inputs.schema(), *self._options.schema()]
        self._op = self._define(name.rpartition(".")[2], schema, self._run_forward_op)

    def __call__(self, inputs: Any, options: Any) -> Any:
        tensors = self._tensors(inputs)
        if is_traced(*tensors):
            if self._is_differentiable:
                refuse_transforms(self._name, *tensors)
            results = self._op(*inputs, *self._options.flatten(options))
        elif self._ending is not None and is_recomputing():
            postponed: list[tuple[Any, ...]] = []
            out = _apply_eagerly((self, inputs, options, postponed), *inputs)
            for arguments in postponed:
                with torch.no_grad():
                    self._ending(out.detach(), *arguments)
            return out
        elif self._is_differentiable:
            return _apply_eagerly((self, inputs, options, None), *inputs)
        else:
            results = self._planned_forward(inputs, options, ())
        return results[0] if self._is_differentiable else self._results.build(iter(results))

    def derivative(self, backward: Callable[..., None]) -> Callable[..., None]:
        self._backward = backward
        # In a list, since a schema has at most 64 parameters.
        saved = [*self._inputs.schema(is_optional=True), "Tensor?[] saved"]
        schema = ["Tensor grad", *saved, *self._options.schema(), "SymInt[] sizes", "str layouts"]
        self._backward_op = self._define(
            f"{self._name.rpartition('.')[2]}_backward", schema, self._run_backward_op
        )
        differentiate_first_result(self._op, self._set_up_op, self._differentiate_op)
        return backward

    def ending(self, fill: Callable[..., None]) -> Callable[..., None]:
        """For the work that only the output needs. Forward may then get True as a last argument.

        It means that forward may return a `Postponed`. A checkpoint's second pass stops once its last tensor
        is saved, and if that is ours, `fill` never runs.
        """
        self._ending = planned(fill)
        return fill

    # What both paths run.

    def _tensors(self, inputs: Sequence[Any]) -> Sequence[Tensor | None]:
        return (*inputs[:-1], *inputs[-1]) if self._has_list else inputs

    def _look_up(self, inputs: Any, options: Any) -> tuple[Any, ...]:
        if self._cached is None:
            return ()
        return (None if options.backend == SHAPES_ONLY else self._cached(inputs, options),)

    def _run_forward(self, inputs: Any, options: Any, others: tuple[Any, ...]) -> list[Any]:
        result = self._forward(inputs, options, *others)
        return [result[0], *self._results.flatten(result[1])] if self._is_differentiable else list(result)

    def _run_backward(
        self,
        grad: Tensor,
        inputs: Any,
        saved: Consumed,
        wanted: Sequence[Any],
        options: Any,
        cached: tuple[Any, ...],
    ) -> list[Tensor | None]:
        is_fake = options.backend == SHAPES_ONLY
        if self._has_list and not is_fake:
            inputs = self._kind(*inputs[:-1], [*map(_as_allocated, inputs[-1])])
        record = self._results.build(iter(saved) if is_fake else map(_as_allocated, saved))
        saved.clear()
        grads = Gradients(grad, self._kind(*wanted))
        self._backward(grad, inputs, record, grads, options, *cached)
        names = self._inputs.types
        return [
            None if each is None else getattr(grads, name) for name, each in zip(names, wanted, strict=True)
        ]

    def _save(self, ctx: Any, inputs: Any, options: Any, saved: Sequence[Tensor | None]) -> None:
        ctx.save_for_backward(*saved, *self._tensors(self._keeps(inputs, options)))
        ctx.options, ctx.wanted = options, [*map(_describe_gradient, inputs)]

    def _differentiate(self, ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
        if grad is None:
            return [None] * len(ctx.wanted)
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{self._name} has no second derivative, so its backward needs create_graph=False"
            )
        tensors, first, fields = ctx.saved_tensors, len(self._results.types), len(ctx.wanted)
        saved, flat = Consumed(tensors[:first]), tensors[first:]
        del tensors
        inputs = (
            self._kind(*flat[: fields - 1], list(flat[fields - 1 :])) if self._has_list else self._kind(*flat)
        )
        grad = grad if grad.layout == torch.strided else grad.to_dense()
        if not is_traced(grad):
            cached = self._look_up(inputs, ctx.options)
            release_saved_tensors(ctx)
            return self._planned_backward(grad, inputs, saved, ctx.wanted, ctx.options, cached)
        sizes = [size for each in ctx.wanted if each is not None for size in each[0]]
        layouts = ",".join(
            ["" if each is None else f"{len(each[0])} {each[1]} {each[2]}" for each in ctx.wanted]
        )
        grads = iter(
            self._backward_op(grad, *inputs, list(saved), *self._options.flatten(ctx.options), sizes, layouts)
        )
        return [None if each is None else next(grads) for each in ctx.wanted]

    # The custom ops.

    def _define(self, name: str, parameters: list[str], run: Callable[..., list[Tensor]]) -> CustomOpDef:
        op = torch.library.custom_op(
            f"narrowgauge::{name}",
            lambda *arguments: run(iter(arguments), is_fake=False),
            mutates_args=(),
            schema=f"({', '.join(parameters)}) -> Tensor[]",
        )
        op.register_fake(lambda *arguments: run(iter(arguments), is_fake=True))
        self.overloads.append(getattr(torch.ops.narrowgauge, name).default)
        return op

    def _read_options(self, arguments: Iterator[Any], is_fake: bool) -> Any:
        options = self._options.build(arguments)
        return options._replace(backend=SHAPES_ONLY) if is_fake else options

    def _run_forward_op(self, arguments: Iterator[Any], *, is_fake: bool) -> list[Tensor]:
        inputs, options = self._inputs.build(arguments), self._read_options(arguments, is_fake)
        run = self._run_forward if is_fake else self._planned_forward
        results = run(inputs, options, self._look_up(inputs, options))
        # An op cannot return None. No operation has a result of bools.
        return [results[0].new_empty(0, dtype=torch.bool) if each is None else each for each in results]

    def _run_backward_op(self, arguments: Iterator[Any], *, is_fake: bool) -> list[Tensor]:
        grad, inputs = next(arguments), self._inputs.build(arguments)
        saved, options = Consumed(next(arguments)), self._read_options(arguments, is_fake)
        sizes, layouts = iter(next(arguments)), next(arguments).split(",")
        wanted = [_read_layout(layout, sizes) if layout else None for layout in layouts]
        run = self._run_backward if is_fake else self._planned_backward
        grads = run(grad, inputs, saved, wanted, options, self._look_up(inputs, options))
        return [each for each in grads if each is not None]

    def _set_up_op(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        arguments = iter(inputs)
        record, options = self._inputs.build(arguments), self._options.build(arguments)
        self._save(ctx, record, options, [None if each.dtype == torch.bool else each for each in output[1:]])
        ctx.listed = len(record[-1]) if self._has_list else 0

    def _differentiate_op(self, ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        results: list[Any] = list(self._differentiate(ctx, grad))
        if self._has_list:
            results[-1] = [None] * ctx.listed
        return *results, *[None] * len(self._options.types)


def operation(
    name: str,
    *,
    keeps: Callable[..., Any] = lambda inputs, _: inputs,
    cached: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Operation]:
    """Both keywords are functions of the inputs and the options.

    Args:
        keeps: Returns the inputs, with None for those that backward does not read.
        cached: Runs outside any plan. What it returns is one more argument of forward and of backward.
    """
    return lambda forward: Operation(name, forward, keeps, cached)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Operation, Any, Any, Any], *_: Any) -> Tensor:
        ctx.operation, inputs, options, postponed = call
        cached = ctx.operation._look_up(inputs, options)
        others = cached if postponed is None else (*cached, True)
        out, *saved = ctx.operation._planned_forward(inputs, options, others)
        ctx.operation._save(ctx, inputs, options, saved)
        if type(out) is Postponed:
            postponed.append(out.arguments)
            return out.out
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.operation._differentiate(ctx, grad)


# `Function.apply` adds only what transforms need, and a call under one takes the custom op.
_apply_eagerly = super(torch.autograd.Function, _Eager).apply


def _describe_gradient(value: Any) -> tuple[torch.Size, torch.dtype, bool] | None:
    """A `_Gradient`'s fields. Making the record itself would double the time."""
    if value is None or not getattr(value, "requires_grad", False):
        return None
    strides = value.stride()
    return value.shape, value.dtype, len(strides) == 3 and bool(strides[1] < strides[2])


def _read_layout(layout: str, sizes: Iterator[int]) -> _Gradient:
    dims, dtype, is_transposed = layout.split()
    shape = torch.Size(itertools.islice(sizes, int(dims)))
    return _Gradient(shape, getattr(torch, dtype.removeprefix("torch.")), is_transposed == "True")


def _as_allocated(saved: Tensor | None) -> Tensor | None:
    """Hooks that offload or pack saved tensors may hand them back with other strides, or unaligned."""
    if saved is None or (saved.is_contiguous() and saved.data_ptr() % 16 == 0):
        return saved
    return saved.clone(memory_format=torch.contiguous_format)
