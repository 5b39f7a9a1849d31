"""The private and renamed names of torch.compile. Those that take seconds to import are found on use."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from narrowgauge.runtime.compat.lookup import MissingName, optional, required, warn_once

_UNORDERED = "Inductor may reorder one rank's collectives, which then ends in a CommError"
_lowerings = required("torch._inductor.lowering:lowerings", cost=_UNORDERED)
_make_fallback = required("torch._inductor.lowering:make_fallback", cost=_UNORDERED)
_tag_to_constraint = required("torch._inductor.lowering:tag_to_layout_constraint", cost=_UNORDERED)
_layout_tag = required("torch._library.utils:get_layout_constraint_tag", cost=_UNORDERED)
_inductor_state = required("torch._inductor.virtualized:V", cost=_UNORDERED)

# (condition), on sizes that only the data decide, such as an all-to-all's, where a graph cannot branch.
# The compiler takes it as true from here on, and the graph checks it when it runs.
promise = optional(
    "torch:_check", instead=lambda _: None, cost="rows whose number the data decide cannot be compiled whole"
)


def size_hint(size: int) -> int:
    """While tracing: a dynamic size's present value, which the graph does not then depend on."""
    shapes: Any = torch.fx.experimental.symbolic_shapes
    # Dynamo knows these by identity. Newer releases have only the first.
    return shapes.optimization_hint(size) if hasattr(shapes, "optimization_hint") else shapes.size_hint(size)


def keep_order(ops: Collection[Any]) -> None:
    """Make Inductor schedule the calls of these ops in the order of the graph."""
    try:
        lowerings, make_fallback, state = _lowerings(), _make_fallback(), _inductor_state()
        constraint_of, tag_of = _tag_to_constraint(), _layout_tag()
    except MissingName as error:
        warn_once(error.path, error.cost)
        return
    for op in ops:
        if op not in lowerings:
            make_fallback(op, layout_constraint=constraint_of(tag_of(op, with_default=True)), warn=False)
            lowerings[op] = functools.partial(_lower_in_order, lowerings[op], ops, state)


def _lower_in_order(
    lower: Callable[..., Any], ops: Collection[Any], state: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    result, graph = lower(*arguments, **keywords), state.graph
    if not hasattr(graph, "additional_buffer_deps"):
        warn_once("torch._inductor.graph:GraphLowering.additional_buffer_deps", _UNORDERED)
        return result
    calls = [each for each in graph.operations if getattr(each, "op_overload", None) in ops]
    if len(calls) > 1:
        graph.additional_buffer_deps[calls[-1].get_operation_name()].add(calls[-2].get_name())
    return result
