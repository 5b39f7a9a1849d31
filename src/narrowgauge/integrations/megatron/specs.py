"""Finding the experts in a module spec. Early releases nest `ModuleSpec`s, and later ones also partials."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig

from narrowgauge.integrations.megatron.experts import REPLACEMENTS
from narrowgauge.integrations.megatron.settings import check_settings


def replace_experts(spec: Any, config: TransformerConfig | None, recipe: str, exact: bool) -> Any:
    if config is not None:
        check_settings(config, recipe)
    replaced = _rewrite(spec, partial(_replace, recipe=recipe, exact=exact))
    # A block's spec lists only its own stage's layers, and those may all be dense.
    may_be_dense = config is not None and config.pipeline_model_parallel_size > 1
    if replaced is spec and not may_be_dense:
        raise ValueError(
            f"the spec must hold an MoE layer; got a {type(spec).__name__} with none. Build it with "
            "num_experts, or pass the config too if it is of a pipeline stage that has only dense layers."
        )
    return replaced


def _rewrite(spec: Any, replace: Callable[[Any], Any]) -> Any:
    """Only what leads to experts is copied. Megatron shares specs between layers and models."""
    if isinstance(spec, MoESubmodules):
        return dataclasses.replace(spec, experts=replace(spec.experts))
    if type(spec) in (list, tuple):
        items = [_rewrite(each, replace) for each in spec]
        return spec if all(new is old for new, old in zip(items, spec, strict=True)) else type(spec)(items)
    if isinstance(spec, dict):
        values = _rewrite(old := list(spec.values()), replace)
        return spec if values is old else dict(zip(spec, values, strict=True))
    if isinstance(spec, partial):
        parts = _rewrite(given := (spec.func, spec.args, spec.keywords), replace)
        return spec if parts is given else partial(parts[0], *parts[1], **parts[2])
    if dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        fields = _rewrite(vars(spec), replace)
        if fields is not vars(spec):
            spec = copy.copy(spec)
            vars(spec).update(fields)
    return spec


def _replace(experts: Any, **options: Any) -> Any:
    if isinstance(experts, ModuleSpec):
        module = _replacement(experts.module)
        return dataclasses.replace(experts, module=module, params=experts.params | options)
    if isinstance(experts, partial):
        return partial(_replacement(experts.func), *experts.args, **experts.keywords | options)
    return ModuleSpec(_replacement(experts), options)


def _replacement(stock: Any) -> type:
    if stock not in REPLACEMENTS:
        raise ValueError(
            "narrowgauge replaces only Megatron's SequentialMLP and TEGroupedMLP; got "
            f"{getattr(stock, '__name__', stock)}. Build the spec with Transformer Engine's layers, or with "
            "moe_grouped_gemm=False."
        )
    return REPLACEMENTS[stock]
