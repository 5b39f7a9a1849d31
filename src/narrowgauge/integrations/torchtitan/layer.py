"""The stand-in for torchtitan's `RoutedExperts`, apart from what differs between its releases."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import spmd_types
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchtitan.config import derive
from torchtitan.models.common.moe import RoutedExperts

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import check_choice, check_integer
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.gemm.choice import resolve_recipe
from narrowgauge.moe import Activation, experts, sorted_experts
from narrowgauge.runtime.compat.compiler import promise

_COMMON_FIELDS = ("token_dispatcher", "num_experts", "top_k", "param_init", "sharding_config")


class Weights(NamedTuple):
    """This rank's share."""

    gate_up: Tensor  # or only the gate, if `up` is given
    up: Tensor | None
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class FusedBase(RoutedExperts):
    """A release's subclass adds `forward`, with that release's signature, and `activation`."""

    # The fields of the stock children's configs that we know of.
    SETTINGS: ClassVar[Collection[str]]
    # The dispatchers that only sort and exchange rows, which `experts` can do in their place.
    PLAIN_DISPATCHERS: ClassVar[Sequence[Any]]

    activation: Activation

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        recipe: str
        exact: bool
        dispatch: str
        capacity: int | None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe, self.exact = config.recipe, config.exact
        self.dispatch, self.capacity = config.dispatch, config.capacity

    @staticmethod
    def stock_children() -> dict[str, list[Any]]:
        """The fused call bypasses these children. For each, the classes that it stands in for."""
        raise NotImplementedError

    @classmethod
    def replace(
        cls, config: RoutedExperts.Config, recipe: str, exact: bool, dispatch: str, capacity: int | None
    ) -> RoutedExperts.Config:
        _check_options(exact, dispatch, capacity)
        children = cls.stock_children()
        known = {*children, *cls.SETTINGS, *_COMMON_FIELDS}
        _require_stock(config, [RoutedExperts], known)
        for name, stock in children.items():
            _require_stock(getattr(config, name), stock, known)
        dispatcher = config.token_dispatcher
        if any(type(dispatcher) is plain.Config for plain in cls.PLAIN_DISPATCHERS):
            _require_stock(dispatcher, cls.PLAIN_DISPATCHERS, known)
        elif dispatch == "narrow":
            raise ValueError(
                f'dispatch="narrow" takes the place of the all-to-all dispatcher only, got '
                f"{type(dispatcher).__qualname__}. Remove that option, or whatever selects that class."
            )
        elif (getattr(dispatcher, "non_blocking_capacity_factor", None) or 1) < 1:
            warnings.warn(
                "With non_blocking_capacity_factor below 1, HybridEP drops the tokens that do not fit, "
                "before they reach narrowgauge's experts. Set it to 1 or None to keep them all.",
                stacklevel=1,
            )
        return derive(config, cls.Config, recipe=recipe, exact=exact, dispatch=dispatch, capacity=capacity)

    def _route(self, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor, weights: Weights) -> Tensor:
        """(T, H) to (T, H). torchtitan's FSDP adds up gradients and never divides, as `experts` does."""
        if spmd_types.is_type_checking():
            raise ValueError("narrowgauge's operations have no SPMD types: turn debug.spmd_typechecking off.")
        dispatcher = self.token_dispatcher
        mesh = getattr(dispatcher, "ep_mesh", None)
        _check_share(weights.down.shape[0], dispatcher.num_experts, 1 if mesh is None else mesh.size())
        if mesh is None and type(dispatcher) in self.PLAIN_DISPATCHERS:
            return self._region(self._run_tokens, communicates=False)(x, scores, ids, weights, None)
        if mesh is not None and self.dispatch == "narrow":
            run = self._region(self._run_tokens, communicates=True)
            return run(x, scores, ids, weights, mesh.get_group())
        # Every dispatcher counts its padding with the group, and applies the scores in combine.
        rows, rows_per_expert, metadata = dispatcher.dispatch(x, scores, ids, counts)
        offs = rows_per_expert.cumsum(0, dtype=torch.int32)
        return dispatcher.combine(
            self._region(self._run_rows, communicates=False)(rows, offs, weights), metadata, x
        )

    def _region(self, run: Callable[..., Tensor], *, communicates: bool) -> Callable[..., Tensor]:
        """`run`, as activation checkpointing must see it."""
        return run

    def _run_tokens(
        self, x: Tensor, scores: Tensor, ids: Tensor, weights: Weights, group: ProcessGroup | None
    ) -> Tensor:
        # Stock experts compute in bf16 whatever the dtype of the model.
        with torch.autocast(x.device.type, torch.bfloat16):
            out = experts(x, ids, scores, **self._arguments(weights), group=group, capacity=self.capacity)
        return out.to(x.dtype)

    def _run_rows(self, rows: Tensor, offs: Tensor, weights: Weights) -> Tensor:
        arguments = self._arguments(weights)
        if self.recipe == "auto":
            # As `experts` does across ranks: the routing, which decides how many rows arrive, has no say.
            stacks, backend = [weights.gate_up, weights.down], choose_backend(rows.device)
            arguments["recipe"] = resolve_recipe("auto", self.exact, stacks, None, backend)
        if torch.compiler.is_compiling():
            promise(rows.shape[0] + BLOCK * offs.shape[0] <= MAX_ROWS)
        with torch.autocast(rows.device.type, torch.bfloat16):
            return sorted_experts(rows, offs, **arguments).to(rows.dtype)

    def _arguments(self, weights: Weights) -> dict[str, Any]:
        return {
            "gate_up": weights.gate_up if weights.up is None else (weights.gate_up, weights.up),
            "down": weights.down,
            "gate_up_bias": weights.gate_up_bias,
            "down_bias": weights.down_bias,
            "activation": self.activation,
            "recipe": self.recipe,
            "exact": self.exact,
        }

    def _check_degrees(self, degrees: Any) -> None:
        if degrees.ep_enabled and not hasattr(self.token_dispatcher, "ep_mesh"):
            raise ValueError(
                f"{type(self.token_dispatcher).__name__} sends no tokens to other ranks: it needs "
                f"parallelism.expert_parallel_degree 1, got {degrees.ep}. Select AllToAllTokenDispatcher."
            )


def from_gpt_oss(name: str) -> list[Any]:
    """That class, if a config can be using it. Importing a model brings in much of the trainer."""
    module = sys.modules.get("torchtitan.models.gpt_oss.moe")
    return [getattr(module, name)] if hasattr(module, name) else []


def _check_options(exact: bool, dispatch: str, capacity: int | None) -> None:
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be true or false; got {exact!r}")
    check_choice("dispatch", dispatch, ("torchtitan", "narrow"))
    if capacity is not None:
        check_integer("capacity", capacity, 1)
        if dispatch != "narrow":
            raise ValueError(
                f'capacity needs dispatch="narrow"; got {dispatch!r}, which sizes its own buffers'
            )


def _check_share(held: int, total: int, ranks: int) -> None:
    if held * ranks != total:
        share = f"all {total}" if ranks == 1 else f"{total // ranks} of the {total}"
        raise ValueError(
            f"narrowgauge needs {share} experts on each rank, got {held}. "
            "Apply FSDP to routed_experts or a module above it, and not to its children."
        )


def _require_stock(config: Any, stock: Sequence[Any], known: Collection[str]) -> None:
    """The fused call would drop whatever a subclass adds, or a field that we do not know turns on."""
    refusal = "narrowgauge's override replaces only torchtitan's stock SwiGLU experts"
    if not any(type(config) is part.Config for part in stock):
        needed = " or ".join(part.Config.__qualname__ for part in stock)
        raise ValueError(
            f"{refusal}: it needs {needed}, got {type(config).__qualname__}. "
            "Remove the override, or whatever selects that class."
        )
    for field in dataclasses.fields(config):
        if field.name not in known and (value := getattr(config, field.name)) != field.default:
            raise ValueError(
                f"{refusal}: it needs {type(config).__qualname__} without {field.name}, "
                f"got a {type(value).__qualname__} there. Remove the override, or whatever sets that field."
            )
