"""`ng.moe.MoE`: a router, its experts, and a shared expert."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from narrowgauge.core.errors import check_choice, check_device, check_dtype, check_tensor
from narrowgauge.core.tracing import autocast_dtype
from narrowgauge.gemm import RECIPES
from narrowgauge.moe.api import experts
from narrowgauge.moe.balancing import count_tokens
from narrowgauge.moe.routing import check_top_k


class MoE(nn.Module):
    """A mixture of SwiGLU experts, from (..., hidden) to (..., hidden).

    Args:
        hidden: The width of a token.
        intermediate: The width of an expert.
        num_experts: How many experts there are.
        top_k: How many of them each token goes to.
        recipe: The experts' number format, as in `grouped_mm`. The router is never narrow.
        score: "softmax" or "sigmoid", which turns the router's logits into weights.
        renormalize: Divide each token's k weights by their sum. By default unless k is 1, where that would
            leave the router without a gradient.
        routed_scale: Then multiply them by this.
        balance_bias: Choose experts by their score plus `expert_bias`, which `update_expert_bias` moves.
        shared_intermediate: The width of one more expert that every token goes through; 0 for none.
    """

    expert_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        recipe: str = "fp8",
        score: str = "softmax",
        renormalize: bool | None = None,
        routed_scale: float = 1.0,
        balance_bias: bool = False,
        shared_intermediate: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("num_experts", num_experts)):
            _check_size(name, size, 1)
        _check_size("shared_intermediate", shared_intermediate, 0)
        check_top_k(top_k, num_experts)
        check_choice("recipe", recipe, RECIPES)
        check_choice("score", score, ("softmax", "sigmoid"))
        self.top_k, self.recipe, self.score = top_k, recipe, score
        self.renormalize, self.routed_scale = top_k > 1 if renormalize is None else renormalize, routed_scale

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = weight(num_experts, hidden)
        self.gate_up = weight(num_experts, 2 * intermediate, hidden)
        self.down = weight(num_experts, hidden, intermediate)
        self.shared_gate_up = weight(1, 2 * shared_intermediate, hidden) if shared_intermediate else None
        self.shared_down = weight(1, hidden, shared_intermediate) if shared_intermediate else None
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if balance_bias else None
        self.register_buffer("expert_bias", bias)
        # Not a buffer: DDP would overwrite every rank's counts with those of the first.
        self._load = torch.zeros(num_experts if balance_bias else 0, device=device, dtype=torch.int64)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` draws each matrix."""
        for weight in self.parameters(recurse=False):
            nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)
        if self.expert_bias is not None:
            self.expert_bias.zero_()
            self._counts(self.expert_bias.device).zero_()

    def forward(self, x: Tensor, *, return_router_logits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """On request also the router's logits, (..., num_experts), for `load_balancing_loss`."""
        check_tensor("x", x)
        num_experts, hidden = self.router.shape
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"x must have shape (..., H={hidden}); got {tuple(x.shape)}")
        check_device("the layer", self.router, x.device)
        if (dtype := autocast_dtype(x.device)) is None:
            check_dtype("x, like the layer outside autocast,", x.dtype, [self.router.dtype])
        # One narrow copy serves the router and all the experts.
        tokens = x.reshape(-1, hidden).to(dtype or x.dtype)
        logits = functional.linear(tokens, self.router)
        ids, weights = self._choose(logits)
        out = experts(tokens, ids, weights, self.gate_up, self.down, recipe=self.recipe)
        if self.shared_gate_up is not None and self.shared_down is not None:
            everyone = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            out = out + experts(tokens, *everyone, self.shared_gate_up, self.shared_down, recipe=self.recipe)
        out = out.view(x.shape)
        return (out, logits.view(*x.shape[:-1], num_experts)) if return_router_logits else out

    @torch.no_grad()
    def update_expert_bias(self, rate: float = 1e-3, *, group: "dist.ProcessGroup | None" = None) -> None:
        """Move each bias by `rate`: up if its expert got fewer tokens than the mean since the last call.

        Tokens count in training mode. Under torch.distributed they are summed over `group`, by default all
        ranks, so each of those must call this.
        """
        if self.expert_bias is None:
            raise RuntimeError("update_expert_bias needs a layer made with balance_bias=True")
        load = self._counts(self.expert_bias.device)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(load, group=group)
        self.expert_bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
        load.zero_()

    def extra_repr(self) -> str:
        num_experts, hidden, intermediate = self.down.shape
        return f"{hidden}, {intermediate}, {num_experts=}, top_k={self.top_k}, recipe={self.recipe!r}"

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(1, torch.float32) if self.score == "softmax" else logits.float().sigmoid()
        if self.expert_bias is None:
            weights, ids = scores.topk(self.top_k, dim=1)
        else:
            ids = (scores.detach() + self.expert_bias).topk(self.top_k, dim=1).indices
            weights = scores.gather(1, ids)
            if self.training:
                self._counts(ids.device).add_(count_tokens(ids, len(self._load)))
        if self.renormalize:
            # Every chosen sigmoid may underflow.
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return ids, weights if self.routed_scale == 1 else weights * self.routed_scale

    def _counts(self, device: torch.device) -> Tensor:
        """FSDP2 moves only parameters and buffers, so the counts may have been left behind."""
        if self._load.device != device:
            self._load = (
                torch.zeros_like(self._load, device=device) if self._load.is_meta else self._load.to(device)
            )
        return self._load

    def _settle_bias(self, values: Tensor | None) -> None:
        """The bias stays float32, or its steps would round away."""
        if self.expert_bias is not None and values is not None:
            if self.expert_bias.dtype != torch.float32:
                self.expert_bias = values.to(self.expert_bias.device, torch.float32)
            self._counts(self.expert_bias.device)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._settle_bias(self.expert_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.expert_bias
        super()._apply(fn, recurse)
        self._settle_bias(before)
        return self


def _check_size(name: str, size: int, least: int) -> None:
    if not isinstance(size, int) or size < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {size!r}")
