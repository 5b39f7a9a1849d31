"""A projection's weights as operands, and how long those casts live."""

import contextlib
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from narrowgauge.core.errors import check_choice, check_tensor
from narrowgauge.core.formats import BLOCK, round_up
from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand, empty_blockwise
from narrowgauge.core.quantized import Quantized
from narrowgauge.core.switch import Switch
from narrowgauge.gemm.precast import Precast, as_frozen
from narrowgauge.gemm.problem import Streamed
from narrowgauge.quant import frozen
from narrowgauge.quant.frozen import Frozen, Storage
from narrowgauge.quant.operands import cast, empty_operand
from narrowgauge.quant.recipe import Recipe
from narrowgauge.quant.stacks import is_column_major
from narrowgauge.runtime.compat.distributed import is_gathered
from narrowgauge.runtime.compat.eager import assert_async, base_of, version_of
from narrowgauge.runtime.op import SHAPES_ONLY

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MODES = ("keep", "recast", "reuse")
_SAMPLES_PER_SIDE = 8


class WeightCasts(NamedTuple):
    """A projection comes in parts of shape (groups, N, K): one, or a gate and an up."""

    fprop: Sequence[Operand | Streamed]  # for each part, or one for all
    dgrad: list[Operand]  # likewise, but blockwise ones are joined into one, which sums over all the parts


Weight = Tensor | Frozen
ORDINARY = Storage()


def as_weight(name: str, value: Tensor | Quantized, dims: int = 3) -> Weight:
    if isinstance(value, Precast) and value.dim() == 3:
        return as_frozen(value)
    return frozen.freeze(name, value, dims) if isinstance(value, Quantized) else value


def check_weight(name: str, value: object) -> None:
    if not isinstance(value, Frozen):
        check_tensor(name, value)


def storage_of(weight: Weight) -> Storage:
    return Storage(weight.format, weight.transposed) if isinstance(weight, Frozen) else ORDINARY


def to_tensors(weight: Weight | None) -> tuple[Any, Any, Any, Any]:
    """As an operation takes it: the weight or its elements, the scales, the second scales, and the codes.

    The codes are given apart only if the first stands for a master weight.
    """
    if not isinstance(weight, Frozen):
        return weight, None, None, None
    if weight.master is None:
        return weight.data, weight.scale, weight.decode_scale, None
    return weight.master, weight.scale, weight.decode_scale, weight.data


def from_tensors(
    weight: Tensor, scale: Any, decode_scale: Tensor | None, codes: Tensor | None, storage: Storage
) -> Weight:
    format, transposed = storage
    if format is None:
        return weight
    return Frozen(weight if codes is None else codes, scale, decode_scale, format, transposed)


def cast_weight(
    parts: Sequence[Any],
    recipe: Recipe,
    via: torch.dtype,
    backend: str,
    *,
    fprop: bool,
    dgrad: bool,
    blocks: RowBlocks | None = None,
    fills_dgrad: bool = True,
) -> WeightCasts:
    """From one read, as if rounded to `via` first. With `blocks`, they may serve only the groups with rows.

    Without `fills_dgrad`, its operand is wanted only for its shape.
    """
    if fprop and recipe.streams and backend != "reference" and all(map(can_stream, parts)):
        rest = cast_weight(parts, recipe, via, backend, fprop=False, dgrad=dgrad, blocks=blocks)
        return WeightCasts([*map(Streamed, parts)], rest.dgrad)
    if isinstance(parts[0], Frozen):
        assert blocks is not None
        return WeightCasts(
            _cast_frozen(parts, recipe, blocks, backend, colwise=False) if fprop else [],
            _cast_frozen(parts, recipe, blocks, backend, colwise=True) if dgrad else [],
        )
    targets: Sequence[bool | Operand] = [dgrad] * len(parts)
    joined = None
    if dgrad and recipe.w.is_blockwise:
        joined = _empty_joined(parts[0], parts, recipe)
        targets = joined.split(len(parts)) if fills_dgrad else [False] * len(parts)
    halves: Sequence[bool | Operand] = [fprop] * len(parts)
    stacked = None
    if fprop and _can_stack(parts, recipe):
        stacked, halves = _empty_stacked(parts)
    # What is saved is written whole, so that the same call saves the same bits.
    routed = None if fprop and dgrad and fills_dgrad else blocks
    casts = [
        cast(part, recipe.w, recipe.rule, backend, rowwise=half, colwise=target, via=via, routed=routed)
        for part, half, target in zip(parts, halves, targets, strict=True)
    ]
    colwise = [joined] if joined else [each.colwise for each in casts if each.colwise]
    return WeightCasts([stacked] if stacked else [each.rowwise for each in casts if each.rowwise], colwise)


def _can_stack(parts: Sequence[Tensor], recipe: Recipe) -> bool:
    """Whether a gate and an up can be cast into one operand, whose GEMM may then fuse the activation."""
    is_pair = len(parts) == 2 and recipe.w.is_blockwise and parts[0].shape[1] % BLOCK == 0
    return is_pair and not any(map(is_column_major, parts))


def _empty_stacked(parts: Sequence[Tensor]) -> tuple[Operand, Sequence[Operand]]:
    """And each part's rows of it."""
    groups, outputs, inputs = parts[0].shape
    whole = empty_blockwise(parts[0], groups, 2 * outputs, inputs, BLOCK)
    halves = zip(whole.data.tensor_split(2, dim=2), whole.scale.tensor_split(2, dim=2), strict=True)
    return whole, [whole._replace(data=data, scale=scale) for data, scale in halves]


def can_stream(weight: Weight) -> bool:
    """Its scales must follow K."""
    return not isinstance(weight, Frozen) or not weight.transposed or weight.format == frozen.NATIVE


def _empty_joined(like: Tensor, parts: Sequence[Weight], recipe: Recipe) -> Operand:
    groups, outputs, inputs = parts[0].shape
    shape = (groups, len(parts) * round_up(outputs, BLOCK), inputs)
    return empty_operand(like, shape, recipe.w, None, colwise=True)


def _cast_frozen(
    parts: Sequence[Frozen], recipe: Recipe, blocks: RowBlocks, backend: str, *, colwise: bool
) -> list[Operand]:
    if not recipe.w.is_blockwise:
        decoded = [frozen.decode(part, blocks, backend) for part in parts]
        return [each._replace(transposed=each.transposed != colwise) for each in decoded]
    # A fake has no address, and these operands are never saved.
    if (len(parts) == 1 or not colwise) and backend != SHAPES_ONLY:
        views = [view for part in parts if (view := frozen.in_place(part, colwise=colwise)) is not None]
        if len(views) == len(parts):
            return views
    if colwise:
        operands = [_empty_joined(parts[0].data, parts, recipe)]
    else:
        operands = [empty_operand(part.data, part.shape, recipe.w, None) for part in parts]
    for part, target in zip(parts, operands[0].split(len(parts)) if colwise else operands, strict=True):
        frozen.fold(part, target, blocks, backend, colwise=colwise)
    return operands


def is_own_cast(weight: Weight, recipe: Recipe) -> bool:
    return recipe.w.is_bf16 and not isinstance(weight, Frozen) and weight.dtype == torch.bfloat16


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


def keeps_casts(weight: Weight, *, in_layer: bool = True) -> bool:
    """Under FSDP2 a kept cast outlives its gathered weight, so each rank would hold the whole model's."""
    if isinstance(weight, Frozen):
        return False
    return _mode.value == "keep" if in_layer and _mode.value is not None else not is_gathered(weight)


def is_reusing() -> bool:
    return _mode.value == "reuse"


def local_part(weight: "DTensor") -> Tensor:
    """This rank's experts, of a DTensor."""
    if not torch.compiler.is_compiling() and is_reusing():
        warnings.warn(
            'cast_weights("reuse") does not remember DTensors, so split experts are cast as under "recast"',
            stacklevel=1,
        )
    return weight.to_local()


def reused(parts: Sequence[Any], recipe: Recipe, via: torch.dtype, backend: str) -> WeightCasts | None:
    """Inside `cast_weights("reuse")`: both casts of this memory, from earlier or from now, if they may be."""
    if isinstance(parts[0], Frozen) or recipe.streams:
        return None
    on_gpu = parts[0].is_cuda
    # A CUDA graph would replay with these casts for ever.
    if is_own_cast(parts[0], recipe) or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return None
    stream = torch.cuda.current_stream(parts[0].device) if on_gpu else None
    key = (recipe, via, stream, *((w.data_ptr(), w.shape, w.stride(), w.dtype) for w in parts))
    sources, casts = _remembered.get(key, ([], None))
    if sources and all(map(_Source.is_current, sources)):
        for part, source in zip(parts, sources, strict=True):
            assert_unchanged(part, source.sample, 'inside cast_weights("reuse")')
        return casts

    _drop_stale_casts()
    owners = [part if isinstance(part, torch.nn.Parameter) else base_of(part) for part in parts]
    # Any other tensor may be a buffer that a compiler refills.
    if not all(isinstance(owner, torch.nn.Parameter) and not owner.is_inference() for owner in owners):
        return None
    sources = [
        _Source(weakref.ref(owner), owner.data_ptr(), version_of(owner), sample(part).clone())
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


def assert_unchanged(weight: Tensor, earlier: Tensor, when: str) -> None:
    """Against its `sample`, on the device."""
    assert_async(
        (sample(weight) == earlier).all(),
        f"a weight changed {when} without autograd or an optimizer knowing, as by a write to .data, "
        "so its cast is stale; write to the parameter itself, under no_grad",
    )


def sample(weight: Tensor) -> Tensor:
    """The bits of a grid of elements in each expert's matrix. Odd steps meet rows of both parities."""
    down, across = (size // _SAMPLES_PER_SIDE | 1 for size in weight.shape[1:])
    return weight.detach()[:, ::down, ::across].view(torch.int16 if weight.itemsize == 2 else torch.int32)
