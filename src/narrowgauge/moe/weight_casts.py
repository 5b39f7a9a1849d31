"""How long the fused layer's cast weights live."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowgauge.core.errors import check_choice
from narrowgauge.core.switch import Switch
from narrowgauge.runtime.compat.eager import assert_async, version_of

_MODES = ("keep", "recast", "reuse")
# The operands of the forward product, and of the backward one.
Casts = tuple[list[Tensor], list[Tensor]]
_SAMPLES_PER_SIDE = 8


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
_remembered: dict[Hashable, tuple[list[_Source], Casts]] = {}


@contextlib.contextmanager
def cast_weights(mode: str) -> Iterator[None]:
    """Choose, for every thread, what expert layers do with their cast weights. Call backward inside.

    It acts on SwiGLU experts without biases, in "fp8", "bf16" and folded "mxfp8". Others always keep theirs.

    Args:
        mode: "keep", the default, holds them from forward until backward. "recast" holds nothing, and casts
            again in backward. "reuse" casts each parameter once for all the micro-batches in the block, and
            again after an optimizer step or any other change in place. Do not write through `.data`.
    """
    check_choice("mode", mode, _MODES)
    with contextlib.ExitStack() as stack:
        if mode == "reuse":
            # Fused optimizers and FSDP2 change parameters without changing their version.
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: _remembered.clear()))
            stack.callback(_remembered.clear)
        stack.enter_context(_mode.set_to(mode))
        yield


def current_mode() -> str:
    return _mode.value or "keep"


def reuse(
    weights: Sequence[Tensor],
    how: Hashable,
    cast: Callable[[bool, bool], Casts],
    forward: bool,
    backward: bool,
) -> Casts:
    """`cast(forward, backward)`, or both casts of the same memory from earlier, made in the same way."""
    on_gpu = weights[0].is_cuda
    # A CUDA graph would replay with these casts for ever.
    if current_mode() != "reuse" or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return cast(forward, backward)
    stream = torch.cuda.current_stream(weights[0].device) if on_gpu else None
    key = (how, stream, *((w.data_ptr(), w.shape, w.stride(), w.dtype) for w in weights))
    sources, casts = _remembered.get(key, ([], ([], [])))
    if sources and all(map(_Source.is_current, sources)):
        for weight, source in zip(weights, sources, strict=True):
            assert_async(
                (_sample(weight) == source.sample).all(),
                'a weight changed inside cast_weights("reuse") without autograd or an optimizer knowing, '
                "as by a write to .data; leave the block before changing it",
            )
        return casts

    _drop_stale_casts()
    # Any other tensor may be a buffer that a compiler refills.
    if not all(isinstance(w, torch.nn.Parameter) and not w.is_inference() for w in weights):
        return cast(forward, backward)
    sources = [_Source(weakref.ref(w), w.data_ptr(), version_of(w), _sample(w).clone()) for w in weights]
    casts = cast(True, True)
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
