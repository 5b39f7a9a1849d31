"""`ng.moe.MoE`: a router, its experts, and a shared expert."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_dtype,
    check_integer,
    check_number,
    check_tensor,
)
from narrowgauge.core.tracing import autocast_dtype
from narrowgauge.gemm import RECIPES
from narrowgauge.moe.api import experts
from narrowgauge.moe.balancing import count_tokens
from narrowgauge.moe.lora import PROJECTIONS
from narrowgauge.moe.parallel.placement import Placement
from narrowgauge.moe.routing import check_capacities, check_top_k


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
        group: A ProcessGroup to split the experts over. All its ranks must build the layer, and call it.
        capacity: As in `experts`.
        expert_capacity: As in `experts`.
        lora_rank: The rank of adapters on the routed experts' three projections; 0 for none.
        lora_scale: What their product is multiplied by.
        share_lora: All experts share the factors on the tokens' side: A of gate and up, and B of down.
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
        group: Any = None,
        capacity: int | None = None,
        expert_capacity: int | None = None,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        share_lora: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("num_experts", num_experts)):
            check_integer(name, size, 1)
        check_integer("shared_intermediate", shared_intermediate, 0)
        check_integer("lora_rank", lora_rank, 0)
        check_number("routed_scale", routed_scale)
        check_number("lora_scale", lora_scale)
        check_top_k(top_k, num_experts)
        check_capacities(capacity, expert_capacity)
        check_choice("recipe", recipe, RECIPES)
        check_choice("score", score, ("softmax", "sigmoid"))
        self.top_k, self.recipe, self.score = top_k, recipe, score
        self.renormalize, self.routed_scale = top_k > 1 if renormalize is None else renormalize, routed_scale
        self.capacity, self.expert_capacity, self.lora_scale = capacity, expert_capacity, lora_scale
        self._placement = Placement(group, num_experts)
        local = self._placement.local_experts

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = weight(num_experts, hidden)
        self.gate_up = weight(local, 2 * intermediate, hidden)
        self.down = weight(local, hidden, intermediate)
        self.shared_gate_up = weight(1, 2 * shared_intermediate, hidden) if shared_intermediate else None
        self.shared_down = weight(1, hidden, shared_intermediate) if shared_intermediate else None
        self._adapted = PROJECTIONS if lora_rank else ()
        for name in self._adapted:
            own, outer = [local], [] if share_lora else [local]
            if name == "down":
                a, b = [*own, lora_rank, intermediate], [*outer, hidden, lora_rank]
            else:
                a, b = [*outer, lora_rank, hidden], [*own, intermediate, lora_rank]
            self.register_parameter(f"{name}_lora_a", weight(*a))
            self.register_parameter(f"{name}_lora_b", weight(*b))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if balance_bias else None
        self.register_buffer("expert_bias", bias)
        # Not a buffer: DDP would overwrite every rank's counts with those of the first.
        self._load = torch.zeros(num_experts if balance_bias else 0, device=device, dtype=torch.int64)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Linear` draws each matrix, but adapters start without effect.

        With a group, all its ranks must call this. They get equal routers and distinct experts.
        """
        for_copies, for_experts = self._placement.generators(self.router.device)
        for name, weight, is_split in self._weights():
            bound = 0 if name.endswith("lora_b") else weight.shape[-1] ** -0.5
            own = self._placement.part_of(weight.detach())
            nn.init.uniform_(own, -bound, bound, generator=for_experts if is_split else for_copies)
        if self.expert_bias is not None:
            self.expert_bias.zero_()
            self._counts(self.expert_bias.device).zero_()

    def distribute(self, mesh: "dist.DeviceMesh") -> Self:
        """Turn the parameters into DTensors on a mesh of the group's ranks: experts sharded, all else copied.

        Checkpoints, gradient norms and FSDP2 need to know that. Call it before making the optimizer.
        """
        for name, weight, is_split in list(self._weights()):
            placed = self._placement.distribute(weight, is_split, mesh)
            self.register_parameter(name, nn.Parameter(placed, weight.requires_grad))
        return self

    def forward(
        self, x: Tensor, *, return_router_logits: bool = False, return_dropped: bool = False
    ) -> Tensor | tuple[Tensor, ...]:
        """On request, the output is followed by the router's logits and then by the count of dropped slots.

        The logits are (..., num_experts), for `load_balancing_loss`.
        """
        check_tensor("x", x)
        num_experts, hidden = self.router.shape
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"x must have shape (..., H={hidden}); got {tuple(x.shape)}")
        check_device("the layer", self.router, x.device)
        if (dtype := autocast_dtype(x.device)) is None:
            check_dtype("x, like the layer outside autocast,", x.dtype, [self.router.dtype])
        # One narrow copy serves the router and all the experts.
        tokens = x.reshape(-1, hidden).to(dtype or x.dtype)
        logits = functional.linear(tokens, self._placement.copy_of(self.router))
        ids, weights = self._choose(logits)
        out, dropped = self._run_experts(tokens, ids, weights, return_dropped)
        if self.shared_gate_up is not None and self.shared_down is not None:
            everyone = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            gate_up, down = (self._placement.copy_of(w) for w in (self.shared_gate_up, self.shared_down))
            out = out + experts(tokens, *everyone, gate_up, down, recipe=self.recipe)
        extras = [logits.view(*x.shape[:-1], num_experts)] if return_router_logits else []
        extras += [] if dropped is None else [dropped]
        return (out.view(x.shape), *extras) if extras else out.view(x.shape)

    @torch.no_grad()
    def update_expert_bias(self, rate: float = 1e-3, *, group: "dist.ProcessGroup | None" = None) -> None:
        """Move each bias by `rate`: up if its expert got fewer tokens than the mean since the last call.

        Tokens count in training mode. Under torch.distributed they are summed over `group`, by default all
        ranks, so each of those must call this.
        """
        if self.expert_bias is None:
            raise RuntimeError("update_expert_bias needs a layer made with balance_bias=True")
        check_number("rate", rate)
        load = self._counts(self.expert_bias.device)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(load, group=group)
        self.expert_bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
        load.zero_()

    def extra_repr(self) -> str:
        (num_experts, hidden), intermediate = self.router.shape, self.down.shape[2]
        return f"{hidden}, {intermediate}, {num_experts=}, top_k={self.top_k}, recipe={self.recipe!r}"

    def _run_experts(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, return_dropped: bool
    ) -> tuple[Tensor, Tensor | None]:
        def local(name: str) -> Tensor:
            return self._placement.part_of(getattr(self, name))

        self._placement.check_distinct_once(local("gate_up"))
        result = experts(
            *(tokens, ids, weights, local("gate_up"), local("down")),
            recipe=self.recipe,
            group=self._placement.group,
            capacity=self.capacity,
            expert_capacity=self.expert_capacity,
            return_dropped=return_dropped,
            lora={name: (local(f"{name}_lora_a"), local(f"{name}_lora_b")) for name in self._adapted},
            lora_scale=self.lora_scale,
        )
        return result if return_dropped else (result, None)

    def _weights(self) -> Iterator[tuple[str, Tensor, bool]]:
        """With whether each is split over the group, rather than copied."""
        for name, weight in self.named_parameters(recurse=False):
            yield name, weight, weight.dim() == 3 and not name.startswith("shared")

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

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        for name, weight, is_split in self._weights():
            if isinstance(saved := state.get(prefix + name), Tensor):
                state[prefix + name] = self._placement.select(saved, weight, is_split)
        super()._load_from_state_dict(state, prefix, *arguments)
        self._settle_bias(self.expert_bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.expert_bias
        super()._apply(fn, recurse)
        self._settle_bias(before)
        return self
