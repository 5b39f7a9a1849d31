"""Keeping Inductor from dropping or reordering calls that other ranks wait for.

Its schedule follows sizes, and those may differ by rank. An op with a registered effect would be safe from
both, but torch cannot checkpoint one.
"""

from typing import Any

import torch

from narrowgauge.runtime.compat.compiler import keep_order

_ops: list[Any] = []


def protect(op: Any) -> None:
    torch.fx.node.has_side_effect(op)
    _ops.append(op)


@torch.compiler.assume_constant_result
def prepare_compiler() -> None:
    """Call it while tracing: Inductor takes seconds to import."""
    keep_order(_ops)
