"""A frozen narrow weight, as a parameter of any module.

It has the shape and float dtype of the weight that it stands for, so PEFT and transformers see nothing new.
Its elements and scales lie end to end in one run of bytes, cut into as many rows as the weight has. FSDP2 can
so shard it at any row, whatever the blocks. A shard means nothing until all are gathered again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from narrowgauge.core.dtensors import to_local
from narrowgauge.core.formats import FORMATS, ceil_div, round_up
from narrowgauge.core.quantized import Quantized
from narrowgauge.runtime.compat.subclasses import no_torch_function, wait_for_collective, wrapper_tensor

_ALIGNMENT = 256
aten = torch.ops.aten


class Packing(NamedTuple):
    """What the bytes of a whole weight hold: unswizzled casts along K."""

    format: str
    shape: tuple[int, ...]  # (N, K) or (E, N, K)
    parts: int = 1  # 2 for a gate and an up that cannot be joined exactly, each with half of N
    is_transposed: bool = False  # the module holds (E, K, N)

    @property
    def row_bytes(self) -> int:
        size = sum(_padded_bytes(*field) for field in self._fields_of_part().values()) * self.parts
        return round_up(ceil_div(size, self.shape[0]), 16)

    def views(self, packed: Tensor) -> tuple[Quantized, ...]:
        flat, start, parts = packed.view(-1), 0, []
        for _ in range(self.parts):
            fields: dict[str, Any] = {}
            for name, (shape, dtype) in self._fields_of_part().items():
                fields[name] = flat[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
                start += _padded_bytes(shape, dtype)
            parts.append(Quantized(format=self.format, **fields))
        return tuple(parts)

    def _fields_of_part(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        spec, (*stack, outputs, inputs) = FORMATS[self.format], self.shape
        rows = outputs // self.parts
        fields = {
            "data": ((*stack, rows, inputs // spec.element.per_byte), spec.element.dtype),
            "scale": ((*stack, ceil_div(rows, spec.height), ceil_div(inputs, spec.length)), spec.scale),
        }
        return fields | ({"decode_scale": (tuple(stack), torch.float32)} if spec.has_tensor_scale else {})


def _padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)


class FrozenWeight(Tensor):
    """It can be moved, copied and sharded, which all keep its bytes. Arithmetic on it raises."""

    packed: Tensor  # (rows, row_bytes), uint8
    packing: Packing
    _parts: tuple[Quantized, ...] | None

    __torch_function__ = no_torch_function

    def __new__(cls, data: "FrozenWeight", requires_grad: bool = False) -> Any:
        """As `nn.Parameter`. accelerate rebuilds a parameter by calling its class so."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, data: "FrozenWeight", requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def empty(
        packing: Packing, dtype: torch.dtype, device: torch.device | str, *, pin_memory: bool = False
    ) -> "FrozenWeight":
        """To be filled through `parts`."""
        size = (packing.shape[0], packing.row_bytes)
        packed = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pin_memory)
        *stack, outputs, inputs = packing.shape
        shape = (*stack, inputs, outputs) if packing.is_transposed else packing.shape
        return _wrap(packed, packing, shape, dtype)

    @property
    def parts(self) -> tuple[Quantized, ...]:
        """The weight, or its gate and its up, as (..., N, K) whichever way round the module holds it."""
        if self._parts is None:
            if len(self.packed) != self.packing.shape[0]:
                raise RuntimeError(f"a shard of a frozen weight cannot be used by itself; got {self!r}")
            # Those made in inference mode could not be saved for a later backward.
            with torch.inference_mode(self.packed.is_inference()):
                self._parts = self.packing.views(self.packed)
        return self._parts

    @property
    def quantized(self) -> Any:
        return as_quantized(self)

    def dequantize(self) -> Tensor:
        """The values, in this weight's shape and dtype."""
        values = torch.cat([part.dequantize(self.dtype) for part in self.parts], -2)
        return values.mT if self.packing.is_transposed else values

    def experts(self, start: int, stop: int) -> "FrozenWeight":
        """A copy of these matrices of a stack, which is whole by itself."""
        packing = self.packing._replace(shape=(stop - start, *self.packing.shape[1:]))
        own = FrozenWeight.empty(packing, self.dtype, self.device)
        for target, source in zip(own.parts, self.parts, strict=True):
            for to, of in zip(fields_as_bytes(target), fields_as_bytes(source), strict=True):
                to.copy_(of[start:stop])
        return own

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "FrozenWeight":
        # fully_shard moves a weight to its device as nn.Parameter(copy), which asks by default.
        if requires_grad and _is_parameter(self):
            raise RuntimeError(
                f"a weight that is frozen in {self.packing.format} has no gradient. Train adapters on it, "
                "as with PEFT's get_peft_model. To train the weight itself, load a bfloat16 checkpoint "
                "without frozen=."
            )
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        # torch's own setter would take the dtype and device, and leave the bytes behind.
        if not isinstance(other, FrozenWeight):
            _refuse("assigning to .data", self)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.packed, self.packing, self._parts = other.packed, other.packing, None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.packing.format}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _rebuild, (
            self.packed,
            tuple(self.packing),
            tuple(self.shape),
            self.dtype,
            _is_parameter(self),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return FrozenWeight(self.clone()) if _is_parameter(self) else self.clone()  # type: ignore[arg-type]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Packing, torch.dtype]]:
        return ["packed"], (self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor],
        context: tuple[Packing, torch.dtype],
        shape: Sequence[int],
        stride: Sequence[int],
    ) -> Tensor:
        packing, dtype = context
        return _wrap(inner["packed"], packing, shape, dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, handler = args[0], _HANDLERS.get(str(op.overloadpacket))
        result = NotImplemented
        if handler is not None and isinstance(first, FrozenWeight):
            # A view is an inference tensor only if its base is.
            with torch.inference_mode(
                first.is_inference() if op.is_view else torch.is_inference_mode_enabled()
            ):
                result = handler(op, *args, **(kwargs or {}))
        elif op == aten.cat.default:
            result = _cat(*args, **(kwargs or {}))
        elif torch.is_inference_mode_enabled():
            # Without autograd, such operations as `to` arrive whole.
            result = op.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            _refuse(str(op.overloadpacket), next(_frozen_among([*args, *(kwargs or {}).values()])))
        return result

    def fsdp_pre_all_gather(self, mesh: DeviceMesh) -> tuple[tuple[Tensor], None]:
        missing = ceil_div(self.packing.shape[0], mesh.size()) - len(self.packed)
        return (nn.functional.pad(self.packed, (0, 0, 0, missing)) if missing else self.packed,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor]] | None:
        if out is not None:
            return None  # It is a view of the memory that FSDP2 has just filled again.
        rows = self.packing.shape[0]
        return _wrap(gathered[0][:rows], self.packing, (rows, *self.shape[1:]), dtype), gathered


def as_quantized(weight: FrozenWeight) -> Any:
    """What `ng.linear` and `ng.moe.experts` take: a Quantized, or a (gate, up) pair."""
    # Dynamo traces a function, but takes what a tensor's property returns for more inputs of the graph.
    parts = weight.packing.views(weight.packed) if torch.compiler.is_compiling() else weight.parts
    return parts[0] if len(parts) == 1 else parts


def is_frozen(weight: Any) -> bool:
    """Also of one that FSDP2 or `split_experts` has made a DTensor of."""
    return isinstance(to_local(weight), FrozenWeight)


def is_frozen_in(weight: Any, format: str) -> bool:
    local = to_local(weight)
    return isinstance(local, FrozenWeight) and local.packing.format == format


def fields_as_bytes(stack: Quantized) -> list[Tensor]:
    """Views to copy between, since torch cannot copy every narrow dtype."""
    fields = [field for field in (stack.data, stack.scale, stack.decode_scale) if field is not None]
    return [field.view(torch.uint8) if field.itemsize == 1 else field for field in fields]


def _wrap(packed: Tensor, packing: Packing, shape: Sequence[int], dtype: torch.dtype) -> FrozenWeight:
    weight = wrapper_tensor(FrozenWeight, tuple(shape), dtype, packed.device)
    weight.packed, weight.packing, weight._parts = packed, packing, None
    return weight


def _rebuild(
    packed: Tensor, packing: tuple[Any, ...], shape: Sequence[int], dtype: torch.dtype, is_parameter: bool
) -> Tensor:
    weight = _wrap(packed, Packing(*packing), shape, dtype)
    return FrozenWeight(weight) if is_parameter else weight


torch.serialization.add_safe_globals([_rebuild])


def _is_parameter(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter)


def _frozen_among(values: Sequence[Any]) -> Iterator[FrozenWeight]:
    for value in values:
        if isinstance(value, FrozenWeight):
            yield value
        elif isinstance(value, list | tuple):
            yield from _frozen_among(value)


def _refuse(what: str, weight: FrozenWeight) -> NoReturn:
    if what.startswith("c10d"):
        raise RuntimeError(
            f"{what} cannot send a weight that is frozen in {weight.packing.format}. Load the checkpoint on "
            "every rank, and turn FSDP's cpu_ram_efficient_loading off."
        )
    raise RuntimeError(
        f"{what} cannot take a weight that is frozen in {weight.packing.format}: only narrowgauge's layers "
        "compute with it. Call enable(model) after get_peft_model, and before DistributedDataParallel. "
        "Adapters on it must be plain LoRA: DoRA and PiSSA read the weight. To merge an adapter, load it "
        "onto a bfloat16 model and merge there. weight.dequantize() gives the values."
    )


# Each handler takes the operation and its arguments, and returns NotImplemented for any that read values.


def _with_rows(weight: FrozenWeight, packed: Tensor) -> FrozenWeight:
    return _wrap(packed, weight.packing, (len(packed), *weight.shape[1:]), weight.dtype)


def _on_rows(op: Any, weight: FrozenWeight, *args: Any, **kwargs: Any) -> FrozenWeight:
    return _with_rows(weight, op(weight.packed, *args, **kwargs))


def _on_bytes(
    op: Any, weight: FrozenWeight, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Any:
    if dtype is not None and (not dtype.is_floating_point or dtype.itemsize == 1):
        return NotImplemented
    return _wrap(op(weight.packed, *args, **kwargs), weight.packing, weight.shape, dtype or weight.dtype)


def _view(
    op: Any, weight: FrozenWeight, shape: Any, stride: list[int] | None = None, offset: int | None = None
) -> Any:
    """FSDP2 keeps a flat view of each shard, which it never reads."""
    is_same = isinstance(shape, list | tuple) and tuple(shape) == weight.shape and not offset
    if is_same and (stride is None or tuple(stride) == weight.stride()):
        return _wrap(weight.packed, weight.packing, weight.shape, weight.dtype)
    if shape == [-1]:
        return _wrap(weight.packed, weight.packing, (weight.numel(),), weight.dtype)
    return NotImplemented


def _slice(op: Any, weight: FrozenWeight, dim: int = 0, *bounds: int | None) -> Any:
    return _on_rows(op, weight, 0, *bounds) if dim == 0 else NotImplemented


def _split(op: Any, weight: FrozenWeight, sizes: int | list[int], dim: int = 0) -> Any:
    return [_with_rows(weight, rows) for rows in op(weight.packed, sizes)] if dim == 0 else NotImplemented


def _pad(op: Any, weight: FrozenWeight, widths: list[int], value: float = 0) -> Any:
    if len(widths) != 2 * weight.dim() or any(widths[:-2]):
        return NotImplemented
    return _on_rows(op, weight, [0, 0, *widths[-2:]])


def _new(op: Any, weight: FrozenWeight, shape: list[int], **options: Any) -> Any:
    if shape != [0] and tuple(shape[1:]) != weight.shape[1:]:
        return NotImplemented
    return _with_rows(weight, weight.packed.new_zeros((shape[0], weight.packed.shape[1])))


def _copy(op: Any, target: FrozenWeight, source: Tensor, *args: Any) -> Any:
    if not isinstance(source, FrozenWeight) or (source.packing, source.shape) != (
        target.packing,
        target.shape,
    ):
        return NotImplemented
    op(target.packed, source.packed, *args)
    return target


def _cat(pieces: list[Any], dim: int = 0) -> Any:
    if dim or not all(isinstance(each, FrozenWeight) and each.dim() > 1 for each in pieces):
        return NotImplemented
    if len({each.packing for each in pieces}) > 1:
        return NotImplemented
    return _with_rows(pieces[0], torch.cat([each.packed for each in pieces]))


_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["aten.detach", "aten.alias", "aten.clone", "aten._pin_memory"], _on_bytes),
    **dict.fromkeys(["aten._to_copy", "aten.empty_like"], _on_bytes),
    **dict.fromkeys(["aten.view", "aten.as_strided"], _view),
    **dict.fromkeys(["aten.split", "aten.split_with_sizes"], _split),
    **dict.fromkeys(["aten.new_zeros", "aten.new_empty"], _new),
    **dict.fromkeys(["_c10d_functional.all_gather_into_tensor", "_c10d_functional.wait_tensor"], _on_rows),
    "_c10d_functional._wrap_tensor_autograd": lambda op, weight: _on_rows(wait_for_collective, weight),
    "aten.slice": _slice,
    "aten.constant_pad_nd": _pad,
    "aten.copy_": _copy,
    "aten.is_pinned": lambda op, weight, *args: op(weight.packed, *args),
}
