"""Llama 4, whose experts are not on transformers' interface.

Its block scales each token by every expert's score, which is zero unless chosen, and runs all those copies.
We run the chosen ones. Only the instances' `forward` changes, so classes, names and state stay as they are.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from narrowgauge.integrations.transformers.layers import Layout, forward_name, run_experts, runs_class_forward

# Not stored on the module as the interface does: PEFT would read `is_transposed`, and reshape its adapters.
LAYOUT = Layout(has_gate=True, has_bias=False, has_post_expert_norm=False, is_transposed=True)


def experts_of(block: nn.Module) -> nn.Module | None:
    """Those of a Llama 4 block, inside any wrappers. None for any other module."""
    # Whoever has such a model has imported this.
    stock: Any = sys.modules.get("transformers.models.llama4.modeling_llama4")
    if stock is None or not isinstance(block, stock.Llama4TextMoe):
        return None
    return next((each for each in block.experts.modules() if isinstance(each, stock.Llama4TextExperts)), None)


def has_stock_forward(module: nn.Module) -> bool:
    """Or ours. Any other does something that ours would drop."""
    if type(module).forward.__module__ != "transformers.models.llama4.modeling_llama4":
        return False
    return is_switched(module) or runs_class_forward(module)


def is_switched(module: nn.Module) -> bool:
    return switched_forward(module) is not None


def switched_forward(module: nn.Module) -> functools.partial[Any] | None:
    own = vars(module).get(forward_name(module))
    return own if getattr(own, "func", None) in (_block_forward, _experts_forward) else None


def switch(block: nn.Module, experts: nn.Module, *, recipe: str, exact: bool) -> None:
    _set_forward(block, _block_forward)
    _set_forward(experts, _experts_forward, recipe=recipe, exact=exact)


def _set_forward(module: nn.Module, function: Callable[..., Any], **options: Any) -> None:
    # Unlike a bound method, a partial survives pickling.
    setattr(module, forward_name(module), functools.partial(function, module, **options))


def _block_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(tokens)
    scores, ids = scores.topk(getattr(block.router, "top_k", block.top_k), dim=1)
    # The score scales the expert's input, so each slot is a token of its own.
    slots = (tokens[:, None] * scores[..., None]).flatten(0, 1)
    # Through the module, for the hooks of PEFT and FSDP.
    routed = block.experts(slots, ids.reshape(-1, 1))
    routed = routed if ids.shape[1] == 1 else routed.unflatten(0, ids.shape).sum(1)
    shared = block.shared_expert(tokens)
    return shared + routed.to(shared.dtype), logits


def _experts_forward(experts: nn.Module, slots: Tensor, ids: Tensor, **options: Any) -> Tensor:
    ones = torch.ones_like(ids, dtype=torch.float32)
    return run_experts(experts, LAYOUT, slots, ids, ones, **options)
