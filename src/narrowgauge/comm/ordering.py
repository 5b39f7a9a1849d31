"""Keeping Inductor from dropping or reordering calls that other ranks wait for.

Its schedule follows sizes, and those may differ by rank. An op with a registered effect would be safe from
both, but torch cannot checkpoint one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

_ops: list[Any] = []


def protect(op: Any) -> None:
    torch.fx.node.has_side_effect(op)
    _ops.append(op)


@torch.compiler.assume_constant_result
def prepare_compiler() -> None:
    """Call it while tracing: Inductor takes seconds to import."""
    from torch._inductor import lowering
    from torch._library.utils import get_layout_constraint_tag

    for op in _ops:
        if op not in lowering.lowerings:
            constraint = lowering.tag_to_layout_constraint(get_layout_constraint_tag(op, with_default=True))
            lowering.make_fallback(op, layout_constraint=constraint, warn=False)
            lowering.lowerings[op] = functools.partial(_lower_in_order, lowering.lowerings[op])


def _lower_in_order(lower: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    from torch._inductor.virtualized import V

    result = lower(*arguments, **keywords)
    calls: list[Any] = [each for each in V.graph.operations if getattr(each, "op_overload", None) in _ops]
    if len(calls) > 1:
        V.graph.additional_buffer_deps[calls[-1].get_operation_name()].add(calls[-2].get_name())
    return result
