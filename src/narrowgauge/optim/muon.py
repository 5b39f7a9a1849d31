"""`ng.optim.Muon`."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.dtensors import is_dtensor
from narrowgauge.core.errors import check_choice, check_dtype, check_number
from narrowgauge.optim import adamw, matrices, wrappers
from narrowgauge.optim.api import DTYPES, check_use_syrk
from narrowgauge.optim.batching import Options, Stack, orthogonalize
from narrowgauge.optim.coefficients import SIMPLE, Coefficients, for_each_step
from narrowgauge.optim.kernels import Descent, Momentum
from narrowgauge.optim.sharded import shards
from narrowgauge.optim.sharded.agreement import check_agreement
from narrowgauge.optim.sharded.exchange import Exchange
from narrowgauge.runtime.compat.distributed import is_unflattening

STATE_VERSION = 1
_VERSION_KEY = "narrowgauge_version"
_OUR_OPTIONS = {"algorithm": "muon", "split": 1, "transposed": False, "extra_scale_factor": 1.0}
_TO_ADAMW = 'put it in a group with "algorithm": "adamw", as ng.optim.param_groups(model) does'
_AS_SAVED = (
    "To resume, build the groups as the saved run did: "
    "ng.optim.param_groups(model, unwrap=False) sorts a wrapped model as earlier releases did"
)


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with its arguments, defaults and state, that also takes stacks of experts.

    Parameters may be DTensors, such as FSDP2's. Then all ranks of their meshes must call `step` together.

    Each of these may also be set for one group.

    Args:
        ns_coefficients: As `newton_schulz`'s `coefficients`.
        eps: From 0 to 1. It has no effect: a direction is in effect divided by its largest magnitude first.
        adjust_lr_fn: None or "original", "match_rms_adamw", "spectral", "shape_scaling", or
            "unit_rms_norm", which is also "spectral_unclamped".
        extra_scale_factor: Multiplies the update, but not the weight decay.
        use_syrk: As in `newton_schulz`, for the whole optimizer. It is not part of the state.

    Only a group can set:
        algorithm: "muon", or "adamw" for embeddings, norms and routers, with AdamW's own `betas` and `eps`.
        split: Treats fused weights as this many equal matrices, or as matrices with these numbers of outputs.
        transposed: The matrices are stored as (inputs, outputs).
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = SIMPLE,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        extra_scale_factor: float = 1.0,
        use_syrk: bool | None = None,
    ) -> None:
        self._use_syrk = use_syrk
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            **_OUR_OPTIONS,
            "extra_scale_factor": extra_scale_factor,
        }
        super().__init__(params, defaults)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Plain dicts with every option.

        Unflattening asks a state for every key of these, and neither torch's states nor ours hold our options
        at their defaults. So that caller alone sees the groups as they are saved.
        """
        return list(map(_without_defaults, self._groups)) if is_unflattening() else self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        # Some wrappers copy `__dict__`. The getter cannot read it there: dynamo would recurse.
        self._groups = self.__dict__["param_groups"] = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            for name, value in adamw.DEFAULTS.items():
                param_group.setdefault(name, value)
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        _check_group(group)
        if group["algorithm"] == "muon":
            for device in {parameter.device for parameter in group["params"]}:
                check_use_syrk(self._use_syrk, device)
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        # torch.distributed.checkpoint asks a checkpoint for every key here, and torch's have none of ours.
        state["param_groups"] = list(map(_without_defaults, state["param_groups"]))
        for group in state["param_groups"]:
            # torch's Muon would load a name that it does not know, and scale by 1.
            group["adjust_lr_fn"] = _torch_name(group["adjust_lr_fn"])
        return state | {_VERSION_KEY: STATE_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A state of torch's leaves the options that only we have at their present values."""
        if (version := state_dict.get(_VERSION_KEY, STATE_VERSION)) != STATE_VERSION:
            raise ValueError(
                f"the state has format version {version!r}; this narrowgauge reads {STATE_VERSION}"
            )
        groups = list(state_dict["param_groups"])
        _check_membership(self.param_groups, groups)
        for index, (own, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
            groups[index] = own | (_OUR_OPTIONS if _VERSION_KEY in state_dict else {}) | saved
            _check_group(groups[index] | {"params": own["params"]})
            if groups[index]["adjust_lr_fn"] == _torch_name(own["adjust_lr_fn"]):
                groups[index]["adjust_lr_fn"] = own["adjust_lr_fn"]
            algorithm = saved.get("algorithm", "adamw" if "betas" in saved else "muon")
            if algorithm != own["algorithm"]:
                raise ValueError(
                    f"group {index} must be {own['algorithm']!r} in the state too; got {algorithm!r}"
                    + (f". {_AS_SAVED}" if "param_names" in saved else "")
                )
        super().load_state_dict(state_dict | {"param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_use_syrk": self._use_syrk}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.param_groups = state["param_groups"]
        super().__setstate__(state)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = collections.defaultdict(list)
        # All is checked before anything changes.
        groups = self.param_groups
        for index, group in enumerate(groups):
            is_muon = group["algorithm"] == "muon"
            for parameter in group["params"]:
                if is_muon and parameter.dim() < 2:
                    raise RuntimeError(
                        f"Muon needs matrices; one has become {tuple(parameter.shape)}. {wrappers.USE_FSDP2}"
                    )
                if parameter.grad is not None:
                    self._check_gradient(parameter)
                    work[index, parameter.device].append(parameter)
        check_agreement(groups)
        exchange = Exchange()
        for (index, _), parameters in work.items():
            group = groups[index]
            if group["algorithm"] == "adamw":
                adamw.step_adamw(parameters, group, self.state)
            else:
                self._step_muon(parameters, group, exchange)
            # Kernels write behind autograd's back.
            inner = [shards.local(parameter) for parameter in parameters if is_dtensor(parameter)]
            torch.autograd.graph.increment_version(parameters + inner)
        exchange.run()
        return loss

    def _check_gradient(self, parameter: Any) -> None:
        shape = tuple(parameter.shape)
        if parameter.grad.layout != torch.strided:
            raise RuntimeError(f"gradients must be dense; got a sparse one for a parameter of shape {shape}")
        shards.check_same_sharding("a gradient", parameter.grad, parameter, may_redistribute=True)
        for name, value in self.state.get(parameter, {}).items():
            if name == "step":
                continue
            shards.check_same_sharding(name, value, parameter)
            if (value.shape, value.device) != (shape, parameter.device):
                raise RuntimeError(
                    f"{name} must have its parameter's shape, {shape}, on {parameter.device}; "
                    f"got {tuple(value.shape)} on {value.device}"
                )

    def _step_muon(self, parameters: list[Any], group: Mapping[str, Any], exchange: Exchange) -> None:
        """Matrices that other ranks share are only added to `exchange`."""
        device, lr = parameters[0].device, group["lr"]
        # One that is on the device stays there, so that a CUDA graph follows it.
        lr = lr.reshape(()).to(device) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr)
        options = Options(
            for_each_step(group["ns_coefficients"], group["ns_steps"]),
            choose_backend(device),
            self._use_syrk,
            Momentum(float(group["momentum"]), bool(group["nesterov"])),
            Descent(lr, float(group["weight_decay"])),
        )
        stacks: list[Stack] = []
        for parameter in parameters:
            state, is_sharded = self.state[parameter], is_dtensor(parameter)
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter if is_sharded else parameter.grad)
            tensors = (shards.local_gradient(parameter).resolve_neg(), shards.local(state["momentum_buffer"]))
            if is_sharded:
                stacks += exchange.add(parameter, *tensors, group, options)
                continue
            for gradient, buffer, weight in zip(
                *(matrices.logical_stacks(tensor, group) for tensor in (*tensors, parameter)), strict=True
            ):
                _, outputs, inputs = weight.shape
                stacks.append(Stack(gradient, buffer, weight, matrices.step_scale(outputs, inputs, group)))
        orthogonalize(stacks, options)


def _without_defaults(group: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in group.items()
        if name not in _OUR_OPTIONS or value != _OUR_OPTIONS[name]
    }


def _check_membership(groups: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    """torch pairs states with parameters by position, which is wrong if they are grouped otherwise."""
    ours, theirs = ([set(group.get("param_names", ())) for group in each] for each in (groups, saved))
    if set().union(*ours) != set().union(*theirs):
        return
    for index, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other:
            raise ValueError(
                f"group {index} must have the same parameters in the state; "
                f"got {min(own ^ other)} in only one of them. {_AS_SAVED}"
            )


def _torch_name(scale: Any) -> Any:
    return matrices.TORCH_NAMES.get(scale, scale)


def _check_group(group: Mapping[str, Any]) -> None:
    check_choice("algorithm", group["algorithm"], ("muon", "adamw"))
    if isinstance(lr := group["lr"], Tensor) and lr.numel() != 1:
        raise ValueError(f"a tensor lr must hold one value; got shape {tuple(lr.shape)}")
    check_number("lr", lr.item() if isinstance(lr, Tensor) else lr, 0)
    for name in ("weight_decay", "momentum", "extra_scale_factor"):
        check_number(name, group[name], 0)
    check_number("eps", group["eps"], 0, 1)
    for_each_step(group["ns_coefficients"], group["ns_steps"])
    check_choice(
        "adjust_lr_fn",
        "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"],
        matrices.SCALES,
    )
    if group["algorithm"] == "adamw":
        # As in torch's AdamW, each may be a tensor.
        adamw.check_betas([beta.item() if isinstance(beta, Tensor) else beta for beta in group["betas"]])
    for name in ("maximize", "amsgrad"):
        if group.get(name):
            raise ValueError(f"Muon has no {name}, so a group must not set it")
    names = group.get("param_names") or ["a parameter"] * len(group["params"])
    for name, parameter in zip(names, group["params"], strict=False):
        _check_parameter(f"{name} of shape {tuple(parameter.shape)}", parameter, group)


def _check_parameter(name: str, parameter: Tensor, group: Mapping[str, Any]) -> None:
    if parameter.layout != torch.strided:
        raise ValueError(f"parameters must be dense, and {name} is sparse; give it to another optimizer")
    check_dtype(name, parameter.dtype, DTYPES)
    if group["algorithm"] == "adamw":
        return
    if (kind := type(shards.local(parameter))).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"Muon needs plain tensors or DTensors of them, and {name} is a {kind.__name__}")
    if parameter.dim() not in (2, 3):
        advice = wrappers.USE_FSDP2 if wrappers.is_fsdp1_managed(parameter) else _TO_ADAMW
        raise ValueError(f"Muon needs matrices or stacks of them, and got {name}; {advice}")
    matrices.check_split(name, parameter, group)
    if is_dtensor(parameter):
        shards.check_shard(name, parameter)
