"""Run the routed experts of a Megatron Core model through `moe.sorted_experts`."""

import warnings
from typing import Any

from narrowgauge.core.errors import check_choice, check_flag
from narrowgauge.quant.recipe import NAMES
from narrowgauge.runtime.compat.versions import Range

__all__ = ["with_experts"]

_TESTED = Range("0.16", "0.21")


def with_experts(spec: Any, config: Any = None, *, recipe: str = "fp8", exact: bool = False) -> Any:
    """A copy of a module spec, in which every MoE layer computes its routed experts with narrowgauge.

    Parameters, their initialization and checkpoints stay those of the experts that the spec had.

    Args:
        spec: Of an MoE layer, a transformer layer, a block, or anything else that holds those.
        config: The model's `TransformerConfig`. With it, settings are checked now, and so on every
            pipeline stage. Without it, they are checked when the experts are built.
        recipe: As in `moe.experts`. Megatron's `fp8` and `fp4` settings then govern only its own layers.
        exact: As in `moe.experts`.
    """
    check_choice("recipe", recipe, NAMES)
    check_flag("exact", exact)
    from megatron.core import __version__

    # Before the next import, which is where a distant release fails.
    if __version__ not in _TESTED:
        warnings.warn(
            f"narrowgauge is tested with Megatron Core {_TESTED}, and this is {__version__}", stacklevel=2
        )
    from narrowgauge.integrations.megatron.specs import replace_experts

    return replace_experts(spec, config, recipe, exact)
