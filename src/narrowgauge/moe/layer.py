"""`ng.moe.MoE`: a router, its experts, and a shared expert."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from narrowgauge.core.errors import (
    check_choice,
    check_device,
    check_dtype,
    check_flag,
    check_integer,
    check_number,
    check_tensor,
)
from narrowgauge.gemm import RECIPES
from narrowgauge.moe.activations import Activation, as_activation
from narrowgauge.moe.api import experts
from narrowgauge.moe.balancing import count_tokens
from narrowgauge.moe.lora import PROJECTIONS
from narrowgauge.moe.parallel.placement import Placement
from narrowgauge.moe.routing import check_capacities, check_top_k
from narrowgauge.runtime.compat.views import reshape_result
from narrowgauge.runtime.tracing import autocast_dtype


class MoE(nn.Module):
    """A mixture of experts, from (..., hidden) to (..., hidden).

    Args:
        hidden: The width of a token.
        intermediate: The width of an expert.
        num_experts: How many experts there are.
        top_k: How many of them each token goes to.
        recipe: The experts' number format, as in `grouped_mm`. The router is never narrow.
        activation: As in `experts`, for the shared expert too; SwiGLU by default. A function of your own
            takes (rows, 2 * width), the gate first.
        exact: As in `grouped_mm`.
        router_dtype: torch.float32 computes the router's logits in that, whatever x's dtype or autocast's.
        score: "softmax" or "sigmoid", which turns the router's logits into weights.
        renormalize: Divide each token's k weights by their sum. By default unless k is 1, where that would
            leave the router without a gradient.
        routed_scale: Then multiply them by this.
        balance_bias: Choose experts by their score plus `expert_bias`, which `update_expert_bias` moves.
        shared_intermediate: The width of one more expert that every token goes through; 0 for none.
        group: A ProcessGroup to split the experts over. All its ranks must build the layer, and call it.
        capacity: As in `experts`.
        expert_capacity: As in `experts`.
        lora_rank: The rank of adapters on the routed experts' projections; 0 for none.
        lora_scale: What their product is multiplied by.
        share_lora: All experts share the factors on the tokens' side: A of gate and up, and B of down.
    """

    expert_bias: Tensor | None
    _float32_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        recipe: str = "fp8",
        activation: Activation | str | Callable[[Tensor], Tensor] | None = None,
        exact: bool = False,
        router_dtype: torch.dtype | None = None,
        score: str = "softmax",
        renormalize: bool | None = None,
        routed_scale: float = 1.0,
        balance_bias: bool = False,
        shared_intermediate: int = 0,
        group: ProcessGroup | None = None,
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
        if router_dtype is not None:
            check_dtype("router_dtype, unless None,", router_dtype, [torch.float32])
        self.activation = _checked_activation(activation, is_split=group is not None)
        if isinstance(self.activation, nn.Module):
            self.activation.to(device=device, dtype=dtype)
        check_flag("exact", exact)
        is_gated = not isinstance(self.activation, Activation) or self.activation.gated
        self.top_k, self.recipe, self.score = top_k, recipe, score
        self.exact, self.router_dtype = exact, router_dtype
        self.renormalize, self.routed_scale = top_k > 1 if renormalize is None else renormalize, routed_scale
        self.capacity, self.expert_capacity, self.lora_scale = capacity, expert_capacity, lora_scale
        self._placement = Placement(group, num_experts)
        local, parts = self._placement.local_experts, 2 if is_gated else 1

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.router = weight(num_experts, hidden)
        self.gate_up = weight(local, parts * intermediate, hidden)
        self.down = weight(local, hidden, intermediate)
        self.shared_gate_up = weight(1, parts * shared_intermediate, hidden) if shared_intermediate else None
        self.shared_down = weight(1, hidden, shared_intermediate) if shared_intermediate else None
        self._adapted = [name for name in PROJECTIONS if lora_rank and (is_gated or name != "gate")]
        for name in self._adapted:
            own, outer = [local], [] if share_lora else [local]
            if name == "down":
                a, b = [*own, lora_rank, intermediate], [*outer, hidden, lora_rank]
            else:
                a, b = [*outer, lora_rank, hidden], [*own, intermediate, lora_rank]
            self.register_parameter(f"{name}_lora_a", weight(*a))
            self.register_parameter(f"{name}_lora_b", weight(*b))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if balance_bias else None
        self.register_buffer("expert_bias", None)
        self._set_bias(bias)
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
            self._set_bias(self.expert_bias.float().zero_())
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
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        expert_ids: Tensor | None = None,
        return_router_logits: bool = False,
        return_dropped: bool = False,
        return_expert_ids: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """The output, and then whatever was asked for, in the order of the keywords.

        Args:
            x: (..., hidden).
            attention_mask: (...), with 0 for padding, which goes to no expert and gives zeros.
            expert_ids: (..., top_k), to replay in place of the router's choice; -1 is no expert. Their
                weights still come from the router's present scores.
            return_router_logits: (..., num_experts), for `load_balancing_loss`.
            return_dropped: The count of slots beyond `expert_capacity`.
            return_expert_ids: (..., top_k) in int64, before any are dropped.
        """
        self._check_inputs(x, attention_mask, expert_ids)
        num_experts, hidden = self.router.shape
        tokens = x.reshape(-1, hidden)
        padding = None if attention_mask is None else attention_mask.reshape(-1, 1) == 0
        # Even with a gradient of zero, a NaN there would reach the router's wgrad.
        tokens = _fill(tokens, padding, 0)
        # One narrow copy serves the router and all the experts.
        narrow = tokens.to(autocast_dtype(x.device) or x.dtype)
        logits = _fill(self._logits(narrow if self.router_dtype is None else tokens), padding, 0)
        ids, weights = self._choose(logits, expert_ids)
        ids = _fill(ids, padding, -1)
        out, dropped = self._run_experts(narrow, ids, weights, return_dropped)
        if self.shared_gate_up is not None and self.shared_down is not None:
            everyone = _fill(torch.zeros_like(ids[:, :1]), padding, -1), torch.ones_like(weights[:, :1])
            gate_up, down = (self._placement.copy_of(w) for w in (self.shared_gate_up, self.shared_down))
            out = out + experts(narrow, *everyone, gate_up, down, **self._expert_options())
        if self.expert_bias is not None and self.training:
            # Slots without an expert go to one more count, which is left out.
            counted = ids.where((ids >= 0) & (ids < num_experts), num_experts)
            self._counts(ids.device).add_(count_tokens(counted, num_experts + 1)[:-1])

        out = reshape_result(out, x.shape)
        extras = [reshape_result(logits, (*x.shape[:-1], num_experts))] if return_router_logits else []
        extras += [] if dropped is None else [dropped]
        extras += [ids.reshape(*x.shape[:-1], self.top_k).clone()] if return_expert_ids else []
        return (out, *extras) if extras else out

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
        self._restore_bias()
        self.expert_bias.add_((load.sum() - load * len(load)).sign(), alpha=rate)
        load.zero_()

    def extra_repr(self) -> str:
        (num_experts, hidden), intermediate = self.router.shape, self.down.shape[2]
        return f"{hidden}, {intermediate}, {num_experts=}, top_k={self.top_k}, recipe={self.recipe!r}"

    def _check_inputs(self, x: Tensor, attention_mask: Tensor | None, expert_ids: Tensor | None) -> None:
        check_tensor("x", x)
        hidden = self.router.shape[1]
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"x must have shape (..., H={hidden}); got {tuple(x.shape)}")
        check_device("the layer", self.router, x.device)
        if autocast_dtype(x.device) is None:
            check_dtype("x, like the layer outside autocast,", x.dtype, [self.router.dtype])
        if attention_mask is not None:
            check_tensor("attention_mask", attention_mask, None)
            _check_layout("attention_mask", attention_mask, x, (), "a value for each token of x")
            if attention_mask.is_floating_point():
                # An additive mask has its zeros at the real tokens, and only the device could tell.
                raise TypeError(
                    f"attention_mask must be bool or integer, with 0 for padding; got {attention_mask.dtype}"
                )
        if expert_ids is not None:
            check_tensor("expert_ids", expert_ids, [torch.int32, torch.int64])
            _check_layout("expert_ids", expert_ids, x, (self.top_k,), "top_k ids for each token of x")

    def _run_experts(
        self, tokens: Tensor, ids: Tensor, weights: Tensor, return_dropped: bool
    ) -> tuple[Tensor, Tensor | None]:
        def local(name: str) -> Tensor:
            return self._placement.part_of(getattr(self, name))

        self._placement.check_distinct_once(local("gate_up"))
        result = experts(
            *(tokens, ids, weights, local("gate_up"), local("down")),
            **self._expert_options(),
            group=self._placement.group,
            capacity=self.capacity,
            expert_capacity=self.expert_capacity,
            return_dropped=return_dropped,
            lora={name: (local(f"{name}_lora_a"), local(f"{name}_lora_b")) for name in self._adapted},
            lora_scale=self.lora_scale,
        )
        return result if return_dropped else (result, None)

    def _expert_options(self) -> dict[str, Any]:
        """Those that the routed and the shared experts have in common."""
        return {"recipe": self.recipe, "exact": self.exact, "activation": self.activation}

    def _weights(self) -> Iterator[tuple[str, Tensor, bool]]:
        """With whether each is split over the group, rather than copied."""
        for name, weight in self.named_parameters(recurse=False):
            yield name, weight, weight.dim() == 3 and not name.startswith("shared")

    def _logits(self, tokens: Tensor) -> Tensor:
        router = self._placement.copy_of(self.router)
        if self.router_dtype is None:
            return functional.linear(tokens, router)
        is_autocast = autocast_dtype(tokens.device) is not None
        with torch.autocast(tokens.device.type, enabled=False) if is_autocast else contextlib.nullcontext():
            return functional.linear(tokens.to(self.router_dtype), router.to(self.router_dtype))

    def _choose(self, logits: Tensor, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(1, torch.float32) if self.score == "softmax" else logits.float().sigmoid()
        if replayed is not None:
            ids = replayed.reshape(-1, self.top_k).long()
            in_range = ids.clamp(0, scores.shape[1] - 1)
            weights = scores.gather(1, in_range).masked_fill(ids != in_range, 0)
        elif (bias := self.expert_bias) is None:
            weights, ids = scores.topk(self.top_k, dim=1)
        else:
            bias = bias if bias.dtype == torch.float32 else self._unrounded(bias)
            ids = (scores.detach() + bias).topk(self.top_k, dim=1).indices
            weights = scores.gather(1, ids)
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

    def _set_bias(self, bias: Tensor | None) -> None:
        """The bias stays float32, or its steps would round away.

        Wrappers recast buffers behind a module's back. The second reference keeps the float32 values then.
        """
        self.expert_bias, self._float32_bias = bias, None if bias is None else bias.detach()

    def _unrounded(self, bias: Tensor) -> Tensor:
        """The float32 values wherever the buffer holds their rounding, and elsewhere what was put there."""
        if self._float32_bias is None or self._float32_bias.is_meta or bias.is_meta:
            return bias.float()
        kept = self._float32_bias = self._float32_bias.to(bias.device)
        return kept.where((bias == kept.bfloat16()) | (bias == kept.half()), bias.float())

    def _restore_bias(self) -> None:
        if (bias := self.expert_bias) is None:
            return
        if bias.dtype != torch.float32:
            self._set_bias(self._unrounded(bias))
        elif self._float32_bias is None or self._float32_bias.untyped_storage() is not bias.untyped_storage():
            # It may have been cast there and back. In place, since a CUDA graph may hold its address.
            self._set_bias(bias.copy_(self._unrounded(bias)))

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._restore_bias()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name, weight, is_split in self._weights():
            if isinstance(saved := state.get(prefix + name), Tensor):
                state[prefix + name] = self._placement.select(saved, weight, is_split)
        self._restore_bias()
        super()._load_from_state_dict(state, prefix, *arguments)
        if self.expert_bias is not None:
            self._set_bias(self.expert_bias.float())
            self._counts(self.expert_bias.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._restore_bias()
        before = self.expert_bias
        super()._apply(fn, recurse)
        if before is not None and (after := self.expert_bias) is not None:
            self._set_bias(after if after.dtype == torch.float32 else before.to(after.device))
            self._counts(after.device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that an earlier release pickled lacks the newer options."""
        newer = {"activation": None, "exact": False, "router_dtype": None, "_float32_bias": None}
        super().__setstate__(state if "exact" in state else newer | state)


def _checked_activation(given: object, *, is_split: bool) -> Activation | Callable[[Tensor], Tensor] | None:
    activation = None if given is None else as_activation(given)
    if is_split and isinstance(activation, nn.Module) and list(activation.parameters()):
        raise ValueError(
            "with a group, the activation must have no parameters, as nothing would sum their gradients; "
            f"got a {type(activation).__name__} that has"
        )
    return activation


def _fill(rows: Tensor, padding: Tensor | None, value: int) -> Tensor:
    return rows if padding is None else rows.masked_fill(padding, value)


def _check_layout(name: str, tensor: Tensor, x: Tensor, last: tuple[int, ...], meaning: str) -> None:
    if tuple(tensor.shape) != (shape := (*x.shape[:-1], *last)):
        raise ValueError(f"{name} must have shape {shape}, {meaning}; got {tuple(tensor.shape)}")
    check_device(name, tensor, x.device)
