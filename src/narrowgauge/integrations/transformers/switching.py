"""`enable`: finding a model's experts, switching them, and saying what became of each."""

import collections
import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from packaging.version import Version
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from narrowgauge.core.errors import check_choice, check_flag, printable
from narrowgauge.gemm import RECIPES
from narrowgauge.integrations.transformers import freezing, layers, llama4, stock_loaders
from narrowgauge.runtime.compat.versions import TESTED


class LayerReport(NamedTuple):
    name: str
    path: str  # "fused", "unfused" or "unchanged"
    reason: str  # empty if it is fused


@dataclass(frozen=True, repr=False)
class Report:
    recipe: str
    exact: bool
    layers: tuple[LayerReport, ...]
    adapted: tuple[str, ...] = ()  # the layers whose adapters all run inside them

    def __repr__(self) -> str:
        counts = collections.Counter(layer.path for layer in self.layers)
        totals = ", ".join(f"{count} {path}" for path, count in counts.items())
        totals += f"; adapters fused in {len(self.adapted)}" * bool(self.adapted)
        return f"narrowgauge experts in {self.recipe}{', exact' * self.exact}: {totals}{_table(self.layers)}"


class FoundExperts(NamedTuple):
    """A module that holds experts, or looks as if it does."""

    name: str
    experts: Any
    layout: layers.Layout | None  # None if we know no way to run it
    llama4_block: nn.Module | None = None


def enable(
    model: nn.Module, *, recipe: str | None = None, frozen: str | None = None, exact: bool | None = None
) -> Report:
    """Run the experts in `model` through narrowgauge, and return a report of each layer's path, to print.

    If it can switch none, it raises and changes nothing.

    Args:
        model: Any module that holds transformers' experts, such as a model, a part of one, or PEFT's wrapper.
        recipe: As in `ng.moe.experts`. By default the one that the model has been given, or else "fp8".
        frozen: "fp8", "mxfp4" or "nvfp4": replace the experts' weights by frozen ones in that format.
        exact: Likewise, or else False.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    if recipe is not None:
        check_choice("recipe", recipe, RECIPES)
    if exact is not None:
        check_flag("exact", exact)
    if frozen is not None:
        check_choice("frozen", frozen, freezing.FROZEN)
    stock_loaders.refuse_stock_narrow(model)
    reports = [(found, _report(found)) for found in find_experts(model)]
    taken = [found for found, report in reports if report.path != "unchanged"]
    if not taken:
        listing = _table([report for _, report in reports])
        raise ValueError(
            "model must hold experts that are on transformers' experts interface, or Llama 4's; "
            f"{printable(type(model).__name__)} has none that narrowgauge can take{listing}"
        )
    recipe = _current_option("recipe", taken, "fp8") if recipe is None else recipe
    exact = _current_option("exact", taken, False) if exact is None else exact
    # The interface reads the implementation from a config, which layers share.
    on_interface = [found.experts for found in taken if found.llama4_block is None]
    configs = _configs_around(model, on_interface)
    for found, report in reports:
        shares_config = id(vars(found.experts).get("config")) in configs
        if report.path == "unchanged" and layers.is_on_interface(found.experts) and shares_config:
            raise ValueError(
                f"experts that share a config switch together, but one cannot be taken:{_table([report])}"
            )
    plans = [
        (experts, name, freezing.plan_freezing(path, experts, name, frozen, layout.is_transposed))
        for path, experts, layout, _ in taken
        if frozen is not None and layout is not None
        for name in layout.weights
    ]

    for experts, name, packing in plans:
        if packing is not None:
            freezing.freeze(experts, name, packing)
    freezing.announce(model, recipe=recipe, exact=exact)
    for experts in on_interface:
        if id(experts.config) not in configs:
            # A part of a model shares its config with layers that the caller did not name.
            experts.config = copy.copy(experts.config)
            configs[id(experts.config)] = experts.config
    for config in configs.values():
        # The public setter would also switch the sub-configs of experts that we cannot take.
        config._experts_implementation_internal = layers.implementation_name(recipe, exact)
    for found in taken:
        if found.llama4_block is not None:
            llama4.switch(found.llama4_block, found.experts, recipe=recipe, exact=exact)
    return Report(recipe, exact, *_with_adapters(reports, _fuse_adapters(model)))


def _current_option(option: str, taken: list[FoundExperts], default: Any) -> Any:
    """What the layers that are switched already have for this option."""
    forwards = [
        layers.FORWARDS.get(found.experts.config._experts_implementation)
        if found.llama4_block is None
        else llama4.switched_forward(found.experts)
        for found in taken
    ]
    values = {forward.keywords[option] for forward in forwards if forward is not None}
    if len(values) > 1:
        raise ValueError(f"give {option}=, since the model's layers differ in it; they have {sorted(values)}")
    return values.pop() if values else default


def _with_adapters(
    reports: list[tuple[FoundExperts, LayerReport]], unfused_because: dict[nn.Module, str]
) -> tuple[tuple[LayerReport, ...], tuple[str, ...]]:
    """Each layer's report, and the names of those whose adapters are fused."""
    lines, adapted = [], []
    for found, report in reports:
        reason = unfused_because.get(found.experts)
        if reason:
            report = LayerReport(found.name, "unfused", ", and ".join(filter(None, (report.reason, reason))))
        elif reason is not None and report.path == "fused":
            adapted.append(found.name)
        lines.append(report)
    return tuple(lines), tuple(adapted)


def find_experts(model: nn.Module) -> Iterator[FoundExperts]:
    blocks = {llama4.experts_of(block): block for block in model.modules()}
    inside: set[nn.Module] = set()
    for path, module in model.named_modules():
        name = path or type(module).__name__
        if module in inside:
            continue
        if layers.is_on_interface(module):
            yield FoundExperts(name, module, layers.layout_of(module))
        elif module in blocks:
            yield FoundExperts(name, module, llama4.LAYOUT, blocks[module])
        elif _looks_like_experts(name, module) and not any(
            layers.is_on_interface(each) or each in blocks for each in module.modules()
        ):
            yield FoundExperts(name, module, None)
        else:
            continue
        inside.update(module.modules())


def _looks_like_experts(name: str, module: nn.Module) -> bool:
    """Shared experts are dense layers."""
    words = [name.rpartition(".")[2].lower(), type(module).__name__.lower()]
    return any(word.endswith("experts") for word in words) and not any("shared" in word for word in words)


def _report(found: FoundExperts) -> LayerReport:
    name, experts, layout, block = found
    kind = type(experts).__name__
    if layout is None:
        return LayerReport(name, "unchanged", f"{kind} is not on transformers' experts interface")
    if unknown := layers.unknown_features(experts, layout):
        reason = f"narrowgauge does not know what {kind} does with {', '.join(unknown)}"
        return LayerReport(name, "unchanged", reason)
    if block is None and not layers.calls_interface(experts):
        return LayerReport(
            name, "unchanged", f"the forward of {kind} bypasses transformers' experts interface"
        )
    if block is not None and not (llama4.has_stock_forward(block) and llama4.has_stock_forward(experts)):
        return LayerReport(name, "unchanged", "the forward of Llama 4's block or experts has been replaced")
    reasons = ["each expert's output has a norm"] if layout.has_post_expert_norm else []
    if layers.fused_activation(experts, layout, getattr(experts, layout.weights[0])) is None:
        reasons.append(f"no ng.moe.Activation is known to equal the gate of {kind}")
    return LayerReport(name, "unfused" if reasons else "fused", ", and ".join(reasons))


def _configs_around(model: nn.Module, experts: list[nn.Module]) -> dict[int, Any]:
    """Those of the whole models that hold them, from which `generate` would set theirs again."""
    wanted, models = set(experts), [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    holders = [each for each in models if not wanted.isdisjoint(each.modules())]
    inside = [each for holder in holders for each in holder.modules() if each in wanted]
    return {id(each.config): each.config for each in (*holders, *inside)}


def _table(reports: list[LayerReport] | tuple[LayerReport, ...]) -> str:
    names = [printable(report.name) for report in reports]
    width = max(map(len, names), default=0)
    return "".join(
        f"\n  {name:{width}}  {report.path}{': ' * bool(report.reason)}{printable(report.reason)}"
        for name, report in zip(names, reports, strict=True)
    )


def _fuse_adapters(model: nn.Module) -> dict[nn.Module, str]:
    """Have PEFT's wrappers hand their factors to the experts that are switched.

    Returns, for each experts module with adapters, why some are not fused, or else "".
    """
    if not _has_peft():
        return {}
    from narrowgauge.integrations.transformers import peft_modules

    return peft_modules.take_all(model)


def _has_peft() -> bool:
    """Whoever has adapters has imported PEFT. We leave alone a release older than those we have tested."""
    version = getattr(sys.modules.get("peft"), "__version__", "0")
    return Version(version).release >= Version(TESTED["peft"].oldest).release


def _on_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """So that it does not matter whether `enable` or `get_peft_model` comes first."""
    if name not in ("base_layer", "model", "base_model") or not isinstance(child, nn.Module):
        return
    if type(parent).__module__.startswith("peft.") and _has_peft():
        from narrowgauge.integrations.transformers import peft_modules

        peft_modules.take(parent, child)


register_module_module_registration_hook(_on_wrapping)
