"""How publishers store a narrow weight: which tensors hold it, and what their shapes and dtypes mean.

A weight is found and checked from the files' headers alone. docs/checkpoints.md has the table of layouts.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.checkpoint_configs import untrainable
from narrowgauge.core.formats import BLOCK, E4M3, E8M0, FORMATS, ceil_div
from narrowgauge.core.tensor_files import Checkpoint, StoredTensor

_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENTS = (E8M0, torch.uint8)
# After the weight's name. Despite its name, `_scale_inv` is what the elements are multiplied by.
_DATA = ("", "_blocks", "_packed")
_SCALES = ("_scale_inv", "_scale", "_scales", "_weight_scale")
_RECIPROCAL = "_global_scale"
_DECODE_SCALES = ("_scale_2", "_weight_scale_2", _RECIPROCAL)


class StoredWeight(NamedTuple):
    """A matrix or a stack in a checkpoint, in a narrow format or, with `format` None, in floats."""

    shape: tuple[int, ...]  # (..., N, K), in elements
    data: StoredTensor
    is_transposed: bool = False  # stored as (..., K, N)
    format: str | None = None
    # These two have all their dimensions, with 1 where a value is repeated.
    scale: StoredTensor | None = None
    decode_scale: StoredTensor | None = None

    @property
    def has_encode_scale(self) -> bool:
        """What is stored is the reciprocal of `decode_scale`."""
        return self.decode_scale is not None and self.decode_scale.name.endswith(_RECIPROCAL)

    def select(self, index: int) -> "StoredWeight":
        """One matrix of a stack."""
        return self._replace(
            shape=self.shape[1:],
            data=self.data.select(index),
            scale=self.scale and self.scale.select(index),
            decode_scale=self.decode_scale and self.decode_scale.select(index),
        )

    def read_data_into(self, out: Tensor) -> None:
        """`out` is contiguous: floats of any dtype, or a narrow format's bytes."""
        if not self.is_transposed and (self.format is not None or out.dtype == self.data.dtype):
            self.data.read_into(out)
            return
        data = self.data.read() if self.format is None else self.data.read().view(torch.uint8)
        out.copy_(data.mT if self.is_transposed else data)

    def read_scale_into(self, out: Tensor) -> None:
        """`out` is contiguous and has the format's shape: float32, or a microscaled format's bytes."""
        assert self.scale is not None
        is_micro = out.dtype == torch.uint8
        if (
            not self.is_transposed
            and self.scale.shape == out.shape
            and (is_micro or self.scale.dtype == out.dtype)
        ):
            self.scale.read_into(out)
            return
        scale = self.scale.read().view(torch.uint8) if is_micro else self.scale.read().float()
        out.copy_(scale.mT if self.is_transposed else scale)

    def read_decode_scale(self) -> Tensor:
        assert self.decode_scale is not None
        stored = self.decode_scale.read().float()
        scale = 1 / stored if self.has_encode_scale else stored
        if not (is_finite := scale.isfinite()).all():
            raise ValueError(f"{self.decode_scale} must give finite weights; got {stored[~is_finite][0]}")
        return scale

    def read_fields(self) -> dict[str, Any]:
        """Those of a `Quantized`, on the host."""
        assert self.format is not None
        spec, (*stack, outputs, inputs) = FORMATS[self.format], self.shape
        data = torch.empty(
            (*stack, outputs, inputs // spec.element.per_byte), dtype=torch.uint8, device="cpu"
        )
        self.read_data_into(data)
        shape = (*stack, *_scale_shape(self.format, outputs, inputs))
        scale = torch.empty(shape, dtype=torch.uint8 if spec.is_micro else spec.scale, device="cpu")
        self.read_scale_into(scale)
        fields = {
            "data": data.view(spec.element.dtype),
            "scale": scale.view(spec.scale),
            "format": self.format,
        }
        if self.decode_scale is not None:
            fields["decode_scale"] = self.read_decode_scale().expand(stack).contiguous()
        return fields


def weight_name(data_name: str) -> str:
    """The name that a weight has in floats, from that of the tensor with its elements."""
    return data_name.removesuffix("_blocks").removesuffix("_packed")


def narrow_weights(tensors: dict[str, StoredTensor]) -> dict[str, list[str]]:
    """Each weight that has narrow elements or a scale, with the names of all the tensors that hold it."""
    weights = {}
    for stored in tensors.values():
        if len(stored.shape) < 2 or stored.name.endswith((*_SCALES, ".scale")):
            continue
        name = weight_name(stored.name)
        is_narrow = stored.dtype.itemsize == 1 and stored.dtype != torch.bool
        has_scale = name + "_scale_inv" in tensors or (
            name.endswith(".weight") and name + "_scale" in tensors
        )
        if name.endswith(".qweight"):
            raise untrainable(str(stored), "GPTQ or AWQ")
        if is_narrow or has_scale:
            names = [*(name + suffix for suffix in (*_DATA, *_DECODE_SCALES)), *_scale_names(name)]
            weights[name] = [each for each in names if each in tensors]
    return weights


def float_weight(stored: StoredTensor, *, is_transposed: bool = False) -> StoredWeight:
    if not stored.dtype.is_floating_point:
        raise ValueError(f"{stored} must be floating-point; got {stored.dtype}")
    return StoredWeight(_swapped(stored.shape) if is_transposed else stored.shape, stored, is_transposed)


def narrow_weight(
    checkpoint: Checkpoint, name: str, *, is_transposed: bool = False, has_blocks: bool = False
) -> StoredWeight:
    """`name` is the one that it has in floats. Only FP8 can be transposed, since FP4 is paired along K.

    Args:
        has_blocks: The config says that FP8 comes in blocks, so one scale for a row or for all is a mistake.
    """
    data = _find(checkpoint, [name + suffix for suffix in _DATA])
    module = name.removesuffix("weight")
    if module + "pre_quant_scale" in checkpoint:
        raise untrainable(str(data), "AWQ")
    if name + ".absmax" in checkpoint or module + "SCB" in checkpoint:
        raise untrainable(str(data), "bitsandbytes")
    if data.dtype == torch.int32:
        raise untrainable(str(data), "packed integers")
    if data.dtype not in (E4M3, *_FP4_PAIRS):
        raise ValueError(f"{data} must be {E4M3}; got {data.dtype}. FP4 must be pairs in uint8 or int8.")
    shape = data.shape
    if data.name == name + "_blocks" and len(shape) > 2:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if len(shape) < 2:
        raise ValueError(f"{data} must have 2 or more dimensions; got shape {data.shape}")
    # The first is the one to ask for, if there is none.
    usual = "_scales" if data.name == name + "_blocks" else "_scale_inv" if data.dtype == E4M3 else "_scale"
    scale = _find(checkpoint, [name + usual, *_scale_names(name)], role=f"the scale of {data.name!r}")
    if data.dtype == E4M3:
        return _fp8(
            StoredWeight(_swapped(shape) if is_transposed else shape, data, is_transposed), scale, has_blocks
        )
    return _fp4(checkpoint, name, StoredWeight((*shape[:-1], 2 * shape[-1]), data), scale)


def _fp8(weight: StoredWeight, scale: StoredTensor, has_blocks: bool) -> StoredWeight:
    (*stack, outputs, inputs), given = weight.shape, scale.shape
    if len(given) == len(stack) + 4 and given[-3] == given[-1] == 1:  # ModelOpt's
        given = (*given[:-3], given[-2])
    if weight.is_transposed and len(given) == len(weight.shape):
        given = _swapped(given)
    blocks = (*stack, *_scale_shape("fp8_128x128", outputs, inputs))
    # By the shape that it may have: the format, and the shape that broadcasts to the format's.
    meanings = {blocks: ("fp8_128x128", blocks)}
    if scale.dtype in _EXPONENTS and inputs % 32 == 0:
        meanings.setdefault((*stack, outputs, inputs // 32), ("mxfp8", (*stack, outputs, inputs // 32)))
    if not has_blocks:
        meanings[()] = ("fp8_128x128", (1,) * len(blocks))
    if not has_blocks and not scale.name.endswith("_scale_inv"):
        for meant, rows, columns, shapes in (
            ("fp8_128x128", 1, 1, [(), (1,), (1, 1)]),
            ("fp8_1x128", outputs, 1, [(outputs,), (outputs, 1)]),
            ("fp8_1x128", outputs, ceil_div(inputs, BLOCK), [(outputs, ceil_div(inputs, BLOCK))]),
        ):
            for shape in shapes:
                meanings.setdefault((*stack, *shape), (meant, (*stack, rows, columns)))
    format, full = meanings.get(given, (None, ()))
    if format != "mxfp8" and not scale.dtype.is_floating_point:
        raise ValueError(f"{scale} must be floating-point; got {scale.dtype}")
    if format is None:
        needed = _swapped(blocks) if weight.is_transposed else blocks
        raise ValueError(
            f"{weight.data} is not in 128x128 blocks: {scale.name!r} must have shape {needed} for "
            f"data of shape {weight.data.shape}; got {scale.shape}"
        )
    return weight._replace(
        format=format, scale=scale._replace(shape=_swapped(full) if weight.is_transposed else full)
    )


def _fp4(checkpoint: Checkpoint, name: str, weight: StoredWeight, scale: StoredTensor) -> StoredWeight:
    if weight.data.dtype == torch.int8 and scale.dtype.itemsize > 1 and not scale.name.endswith(".scale"):
        raise untrainable(str(weight.data), "int8")
    if scale.dtype not in (E4M3, *_EXPONENTS):
        raise ValueError(f"{scale} must be {E4M3} for NVFP4, or {E8M0} or uint8 for MXFP4; got {scale.dtype}")
    format, (*stack, outputs, inputs) = "nvfp4" if scale.dtype == E4M3 else "mxfp4", weight.shape
    if inputs % FORMATS[format].length:
        raise ValueError(
            f"{weight.data} must have rows of whole {format} blocks of {FORMATS[format].length}; got {inputs}"
        )
    if scale.shape != (needed := (*stack, *_scale_shape(format, outputs, inputs))):
        raise ValueError(
            f"{scale} must have shape {needed} for {format} data of shape {weight.data.shape} "
            f"with {scale.dtype} scales; got {scale.shape}"
        )
    if format == "mxfp4":
        return weight._replace(format=format, scale=scale)
    usual = _RECIPROCAL if weight.data.name.endswith("_packed") else _DECODE_SCALES[0]
    names = [name + suffix for suffix in (usual, *_DECODE_SCALES)]
    second = _find(checkpoint, names, role=f"the second scale of {weight.data.name!r}")
    if not second.dtype.is_floating_point or second.dtype.itemsize == 1:
        raise ValueError(f"{second} must be floating-point, of 16 bits or more; got {second.dtype}")
    if (count := math.prod(second.shape)) not in (1, math.prod(stack)):
        raise ValueError(f"{second} must hold one value for each matrix; got shape {second.shape}")
    second = second._replace(shape=tuple(stack) if count > 1 else (1,) * len(stack))
    return weight._replace(format=format, scale=scale, decode_scale=second)


def _scale_names(name: str) -> list[str]:
    beside = [name.removesuffix("weight") + "scale"] if name.rpartition(".")[2] == "weight" else []
    return [*(name + suffix for suffix in _SCALES), *beside]


def _scale_shape(format: str, outputs: int, inputs: int) -> tuple[int, int]:
    return ceil_div(outputs, FORMATS[format].height), ceil_div(inputs, FORMATS[format].length)


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _find(checkpoint: Checkpoint, names: list[str], *, role: str | None = None) -> StoredTensor:
    for name in names:
        if name in checkpoint:
            return checkpoint[name]
    scaled = [key.removesuffix("_scale_inv") for key in checkpoint.places if key.endswith("_scale_inv")]
    others = [key for key in checkpoint.places if key.endswith(("weight_scale", "_scales", ".scale"))]
    if role is not None and (scaled or others or not names[0].endswith("_scale_inv")):
        found = f"{role} is missing, under that name and any other"
    elif scaled:
        found = f"it has {len(scaled)} FP8 weights, such as {scaled[0]!r}"
    else:
        found = f"it has scales such as {others[0]!r}" if others else "no name ends in _scale_inv"
    raise ValueError(f"{str(checkpoint.path)!r} has no tensor {names[0]!r}; {found}")
