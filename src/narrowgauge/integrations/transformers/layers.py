"""One of transformers' experts modules as a call of `moe.experts`, and what we refuse to take."""

import contextlib
import functools
import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from narrowgauge import moe
from narrowgauge.comm.control import member_of
from narrowgauge.core.formats import round_up
from narrowgauge.gemm import RECIPES
from narrowgauge.gemm.weights import local_part
from narrowgauge.integrations.frozen import FrozenWeight, as_quantized
from narrowgauge.integrations.transformers import gates
from narrowgauge.moe.lora import Adapters
from narrowgauge.moe.parallel.ops import sum_gradient
from narrowgauge.runtime.compat.eager import without_modes
from narrowgauge.runtime.compat.modules import (
    class_of,
    member_names,
    own_attribute,
    replacing_parameters,
    unsaved_buffers,
)
from narrowgauge.runtime.tracing import autocast_dtype

# The name that transformers knows each recipe by.
IMPLEMENTATIONS = {
    recipe: "narrowgauge" if recipe == "fp8" else f"narrowgauge_{recipe}" for recipe in RECIPES
}


class Layout(NamedTuple):
    """The keywords of `use_experts_implementation`, but for the gate's order, which we find by trying it."""

    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool

    @property
    def weights(self) -> list[str]:
        return ["gate_up_proj" if self.has_gate else "up_proj", "down_proj"]

    @property
    def stacks(self) -> list[str]:
        """The parameters that go to the GEMMs."""
        return self.weights + [f"{name}_bias" for name in self.weights if self.has_bias]


class Split(NamedTuple):
    """What `split_experts` leaves on a module. It also tells our DTensors from anyone else's."""

    capacity: int | None
    replicated: tuple[str, ...]  # the gate's and the norm's own parameters
    fits_each_call: bool = False  # without a capacity, in place of the group's `max_tokens`


_FLAGS = (*Layout._fields, "is_concatenated")
# The decorator stores each of its keywords on the module. At its default, a new one changes nothing.
_NEW_FLAG_DEFAULTS = {
    name: keyword.default
    for name, keyword in inspect.signature(use_experts_implementation).parameters.items()
    if name not in (*_FLAGS, "experts_class", "experts_interface")
}
# Where torch's parametrizations, and so PEFT, and FSDP1 keep what they compute the weights from.
_WRAPPER_STATE = ("parametrizations", "_flat_param")


def implementation_name(recipe: str, exact: bool) -> str:
    return IMPLEMENTATIONS[recipe] + "_exact" * exact


def is_on_interface(module: nn.Module) -> bool:
    """`use_experts_implementation` leaves no other mark. Wrappers forward attributes, so look past those."""
    return {"has_gate", "is_concatenated"} <= vars(module).keys()


def calls_interface(experts: nn.Module) -> bool:
    """A subclass inherits the interface's marks even if it has a forward of its own, or another registry."""
    if not runs_class_forward(experts):
        return False
    for forward in (vars(base)["forward"] for base in type(experts).__mro__ if "forward" in vars(base)):
        if not inspect.isfunction(forward):
            return False
        if any(each is ALL_EXPERTS_FUNCTIONS for each in inspect.getclosurevars(forward).nonlocals.values()):
            return True
        if "forward" not in inspect.unwrap(forward).__code__.co_names:
            return False
    return False


def runs_class_forward(module: nn.Module) -> bool:
    own = vars(module).get(forward_name(module))
    return own is None or getattr(own, "__func__", None) is type(module).forward


def forward_name(module: nn.Module) -> str:
    """accelerate's hooks, as of `device_map`, wrap what they keep under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def layout_of(experts: Any) -> Layout:
    # transformers 5.17 lacks the norm's flag.
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return Layout(experts.has_gate, experts.has_bias, has_norm, experts.is_transposed)


def fused_activation(experts: nn.Module, layout: Layout, gate_up: Tensor) -> moe.Activation | None:
    width = gate_up.shape[2 if layout.is_transposed else 1]
    return gates.recognize(experts, gated=layout.has_gate, width=width)


def run_experts(
    experts: Any,
    layout: Layout,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    recipe: str,
    exact: bool,
    lora: Adapters | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    """(T, H) -> (T, H), in x's dtype. `lora` comes from PEFT's wrappers, and has all experts' factors."""
    refuse_unknown_features(experts, layout)
    stacks = [getattr(experts, name) for name in layout.stacks]
    group, capacity, first_expert, replicated = None, None, 0, {}
    if (split := own_attribute(experts, "_narrowgauge_split")) is not None:
        mesh, stacks = stacks[0].device_mesh, [*map(local_part, stacks)]
        group, capacity = mesh.get_group(), split.capacity
        if capacity is None and split.fits_each_call:
            capacity = _worst_case(group, ids.numel())
        first_expert = mesh.get_local_rank() * stacks[0].shape[0]
        if lora:
            own = slice(first_expert, first_expert + stacks[0].shape[0])
            lora = {name: (a[own], b[own]) for name, (a, b) in lora.items()}
        for name in split.replicated:
            replicated[name] = sum_gradient(getattr(*owner_of(experts, name)).to_local(), group)
    gate_up, down, *biases = stacks
    activation = fused_activation(experts, layout, gate_up)
    # Calibration must see each projection's input, which the fused layer never stores.
    if (observers := own_attribute(experts, "_narrowgauge_observers")) is not None:
        activation = None
        observers[layout.weights[0]](x)

    def with_local_parameters() -> contextlib.AbstractContextManager[None]:
        return replacing_parameters(experts, replicated) if replicated else contextlib.nullcontext()

    def gate(preactivations: Tensor) -> Tensor:
        with with_local_parameters():
            act = gates.apply_gate(experts, preactivations, gated=layout.has_gate)
        if observers is not None:
            observers["down_proj"](act)
        return act

    def norm(rows: Tensor, local_ids: Tensor) -> Tensor:
        # Its parameters are whole on every rank.
        with with_local_parameters():
            return experts._apply_post_expert_norm(rows, local_ids + first_expert)

    out = moe.experts(
        x if (dtype := autocast_dtype(x.device)) is None else x.to(dtype),
        ids,
        weights,
        _operand(gate_up, layout),
        _operand(down, layout),
        activation=gate if activation is None else activation,
        gate_up_bias=biases[0] if biases else None,
        down_bias=biases[1] if biases else None,
        post_expert_norm=norm if layout.has_post_expert_norm else None,
        recipe=recipe,
        exact=exact,
        group=group,
        capacity=capacity,
        lora=lora,
        lora_scale=lora_scale,
    )
    return out if dtype is None else out.to(x.dtype)


@torch.compiler.disable
def _worst_case(group: ProcessGroup, slots: int) -> int:
    """Room for all ranks' slots. The hosts ask each other, and none waits for its device.

    It depends on this call alone, so a recomputed layer gets the same. Rounding up, by an eighth at most,
    leaves the allocator few sizes.
    """
    member: Any = member_of(group)
    with without_modes():
        total = sum(count for (count,) in member.hosts.exchange([slots], member.timeout))
    return round_up(max(total, 1), 1 << max(total.bit_length() - 4, 0))


def _operand(stack: Tensor, layout: Layout) -> Any:
    """As (E, N, K)."""
    if isinstance(stack, FrozenWeight):
        return as_quantized(stack)
    return stack.mT if layout.is_transposed else stack


def owner_of(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that holds a parameter, and its name there."""
    *parents, name = path.split(".")
    for parent in parents:
        module = getattr(module, parent)
    return module, name


def refuse_unknown_features(experts: nn.Module, layout: Layout) -> None:
    if unknown := unknown_features(experts, layout):
        raise ValueError(
            f"narrowgauge does not know what {type(experts).__name__} does with {', '.join(unknown)}. "
            'Use another experts implementation, such as "grouped_mm".'
        )


def unknown_features(experts: nn.Module, layout: Layout) -> list[str]:
    """We replace the module's forward, so whatever we do not know of would be dropped silently."""
    flags = [
        name for name, default in _NEW_FLAG_DEFAULTS.items() if getattr(experts, name, default) != default
    ]
    # Flags that a model sets itself. Dynamo cannot list a module's attributes.
    if not torch.compiler.is_compiling():
        raised = [name for name, value in vars(experts).items() if value is True and name not in _FLAGS]
        flags += [
            name for name in raised if name.startswith(("has_", "is_")) and name not in _NEW_FLAG_DEFAULTS
        ]
    cls: Any = class_of(experts)
    stacks = layout.stacks
    members = [name for name in member_names(experts) if name not in stacks and name != "act_fn"]
    if not members and not _other_hooks(cls):
        return flags
    known = [*_WRAPPER_STATE]
    for hook in ["_apply_gate", *(["_apply_post_expert_norm"] if layout.has_post_expert_norm else [])]:
        known += gates.names_in(cls, getattr(cls, hook, None))
    # torch's pruning and weight norm compute a stack from these before each forward.
    known += [stack + suffix for stack in stacks for suffix in ("_orig", "_mask", "_g", "_v")]
    # A gate that is set on the module may use any member, and an unsaved buffer may be someone's statistic.
    # Those count only if the forward that we replace names them.
    excused = members if "_apply_gate" in experts.__dict__ else unsaved_buffers(experts)
    known += [name for name in excused if name not in gates.names_in(cls, cls.forward)]
    return flags + [name for name in (*members, *_other_hooks(cls)) if name not in known]


@torch.compiler.assume_constant_result
def _other_hooks(cls: type) -> tuple[str, ...]:
    return _find_other_hooks(cls)


@functools.lru_cache(1024)
def _find_other_hooks(cls: type) -> tuple[str, ...]:
    own = [name for base in cls.__mro__ if base not in (nn.Module, object) for name in vars(base)]
    ours = ("_apply_gate", "_apply_post_expert_norm")
    return tuple(name for name in own if name.startswith("_apply_") and name not in ours)


def _interface_forward(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    return run_experts(experts, layout_of(experts), hidden_states, top_k_index, top_k_weights, **options)


FORWARDS = {
    implementation_name(recipe, exact): functools.partial(_interface_forward, recipe=recipe, exact=exact)
    for recipe, exact in itertools.product(RECIPES, (False, True))
}
for _name, _forward in FORWARDS.items():
    ALL_EXPERTS_FUNCTIONS.register(_name, _forward)
