"""A projection's weights as operands, and how long those casts live."""

import contextlib
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowgauge.core.errors import check_choice
from narrowgauge.core.formats import BLOCK, round_up
from narrowgauge.core.operand import BF16, Operand
from narrowgauge.core.switch import Switch
from narrowgauge.quant.operands import cast, empty_operand
from narrowgauge.quant.recipe import Recipe
from narrowgauge.runtime.compat.distributed import is_gathered
from narrowgauge.runtime.compat.eager import assert_async, base_of, version_of

_MODES = ("keep", "recast", "reuse")
_SAMPLES_PER_SIDE = 8


class WeightCasts(NamedTuple):
    """A projection comes in parts of shape (groups, N, K): one, or a gate and an up."""

    fprop: list[Operand]  # for each part
    dgrad: list[Operand]  # likewise, but blockwise ones are joined into one, which sums over all the parts


def cast_weight(
    parts: Sequence[Tensor], recipe: Recipe, via: torch.dtype, backend: str, *, fprop: bool, dgrad: bool
) -> WeightCasts:
    """From one read, as if rounded to `via` first."""
    targets: Sequence[bool | Operand] = [dgrad] * len(parts)
    joined = None
    if dgrad and recipe.w.is_blockwise:
        groups, outputs, inputs = parts[0].shape
        shape = (groups, len(parts) * round_up(outputs, BLOCK), inputs)
        joined = empty_operand(parts[0], shape, recipe.w, None, colwise=True)
        targets = joined.split(len(parts))
    casts = [
        cast(part, recipe.w, recipe.rule, backend, rowwise=fprop, colwise=target, via=via)
        for part, target in zip(parts, targets, strict=True)
    ]
    colwise = [joined] if joined else [each.colwise for each in casts if each.colwise]
    return WeightCasts([each.rowwise for each in casts if each.rowwise], colwise)


def is_own_cast(weight: Tensor, recipe: Recipe) -> bool:
    return recipe.w.rowwise == BF16 and weight.dtype == torch.bfloat16


class _Source(NamedTuple):
    """A parameter, as it was when it was cast."""

    parameter: weakref.ref[Tensor]
    address: int
    version: int
    sample: Tensor

    def is_current(self) -> bool:
        if (parameter := self.parameter()) is None:
            return False
        return parameter.data_ptr() == self.address and version_of(parameter) == self.version


_mode = Switch()
_remembered: dict[Hashable, tuple[list[_Source], WeightCasts]] = {}


@contextlib.contextmanager
def cast_weights(mode: str) -> Iterator[None]:
    """Choose, for every thread, what expert layers do with their cast weights. Call backward inside.

    Args:
        mode: "keep" holds them from forward until backward, and is the default outside FSDP2. "recast" holds
            nothing, and casts again in backward. "reuse" casts each parameter once for all the micro-batches
            in the block, and again after an optimizer step or any other change in place. Do not write
            through `.data`.
    """
    check_choice("mode", mode, _MODES)
    with contextlib.ExitStack() as stack:
        if mode == "reuse":
            # Fused optimizers and FSDP2 change parameters without changing their version.
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: _remembered.clear()))
            stack.callback(_remembered.clear)
        stack.enter_context(_mode.set_to(mode))
        yield


def keeps_casts(weight: Tensor, *, in_layer: bool = True) -> bool:
    """Under FSDP2 a kept cast outlives its gathered weight, so each rank would hold the whole model's."""
    return _mode.value == "keep" if in_layer and _mode.value is not None else not is_gathered(weight)


def is_reusing() -> bool:
    return _mode.value == "reuse"


def local_part(weight: Any) -> Tensor:
    """This rank's experts, of a DTensor."""
    if not torch.compiler.is_compiling() and is_reusing():
        warnings.warn(
            'cast_weights("reuse") does not remember DTensors, so split experts are cast as under "recast"',
            stacklevel=1,
        )
    return weight.to_local()


def reused(parts: Sequence[Tensor], recipe: Recipe, via: torch.dtype, backend: str) -> WeightCasts | None:
    """Inside `cast_weights("reuse")`: both casts of this memory, from earlier or from now, if they may be."""
    on_gpu = parts[0].is_cuda
    # A CUDA graph would replay with these casts for ever.
    if is_own_cast(parts[0], recipe) or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return None
    stream = torch.cuda.current_stream(parts[0].device) if on_gpu else None
    key = (recipe, via, stream, *((w.data_ptr(), w.shape, w.stride(), w.dtype) for w in parts))
    sources, casts = _remembered.get(key, ([], None))
    if sources and all(map(_Source.is_current, sources)):
        for part, source in zip(parts, sources, strict=True):
            assert_async(
                (_sample(part) == source.sample).all(),
                'a weight changed inside cast_weights("reuse") without autograd or an optimizer knowing, '
                "as by a write to .data; leave the block before changing it",
            )
        return casts

    _drop_stale_casts()
    owners = [part if isinstance(part, torch.nn.Parameter) else base_of(part) for part in parts]
    # Any other tensor may be a buffer that a compiler refills.
    if not all(isinstance(owner, torch.nn.Parameter) and not owner.is_inference() for owner in owners):
        return None
    sources = [
        _Source(weakref.ref(owner), owner.data_ptr(), version_of(owner), _sample(part).clone())
        for owner, part in zip(owners, parts, strict=True)
    ]
    casts = cast_weight(parts, recipe, via, backend, fprop=True, dgrad=True)
    _remembered[key] = (sources, casts)
    return casts


def _drop_stale_casts() -> None:
    for key, (sources, _) in list(_remembered.items()):
        if not all(map(_Source.is_current, sources)):
            _remembered.pop(key, None)
            parameter = sources[0].parameter()
            if parameter is not None and parameter.untyped_storage().nbytes() < parameter.nbytes:
                warnings.warn(
                    'cast_weights("reuse") only adds work while weights are freed between uses; under FSDP2 '
                    "it needs reshard_after_forward=False and set_reshard_after_backward(False)",
                    stacklevel=1,
                )


def _sample(weight: Tensor) -> Tensor:
    """The bits of a grid of elements in each expert's matrix. Odd steps meet rows of both parities."""
    down, across = (size // _SAMPLES_PER_SIDE | 1 for size in weight.shape[1:])
    return weight.detach()[:, ::down, ::across].view(torch.int16 if weight.itemsize == 2 else torch.int32)
