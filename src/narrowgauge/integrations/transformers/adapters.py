"""Finding PEFT's modules around our experts. PEFT is optional: whoever has such a module has imported it."""

import sys
from typing import Any

from packaging.version import Version
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from narrowgauge.runtime.compat.versions import TESTED


def fuse(model: nn.Module) -> dict[nn.Module, str]:
    """Have PEFT's wrappers hand their factors to the experts that are switched.

    Returns, for each experts module with adapters, why some are not fused, or else "".
    """
    if not _has_peft():
        return {}
    from narrowgauge.integrations.transformers import peft_modules

    return peft_modules.take_all(model)


def _has_peft() -> bool:
    """We leave alone a release whose layout of the factors we have not tested."""
    version = getattr(sys.modules.get("peft"), "__version__", "0")
    return Version(version).release >= Version(TESTED["peft"].oldest).release


def _on_wrapping(parent: nn.Module, name: str, child: Any) -> None:
    """So that it does not matter whether `enable` or `get_peft_model` comes first."""
    if name not in ("base_layer", "model", "base_model") or not isinstance(child, nn.Module):
        return
    if type(parent).__module__.startswith("peft.") and _has_peft():
        from narrowgauge.integrations.transformers import peft_modules

        peft_modules.take(parent, child)


register_module_module_registration_hook(_on_wrapping)
