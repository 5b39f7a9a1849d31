"""A weight's narrow matrices: its own bytes if it has them, and otherwise what the recipes round it to."""

from typing import NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.dtensors import to_local
from narrowgauge.core.errors import printable
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.quantized import Quantized
from narrowgauge.integrations.frozen import is_frozen, is_frozen_in
from narrowgauge.integrations.transformers.exporting.weights import Weight
from narrowgauge.quant import quantize


class Matrix(NamedTuple):
    """An expert's or a dense layer's, on the host."""

    parts: tuple[Quantized, ...]  # it, or a gate and an up that cannot be joined
    encode_scales: Tensor | None = None  # for each part, as its checkpoint had it

    def split(self, parts: int) -> list["Matrix"]:
        """Itself, or its gate and its up."""
        own = self.parts
        if len(own) < parts:
            (q,) = own
            pairs = zip(q.data.chunk(parts), q.scale.chunk(parts), strict=True)
            own = tuple(
                Quantized(data=d, scale=s, format=q.format, decode_scale=q.decode_scale) for d, s in pairs
            )
        given = self.encode_scales
        return [
            Matrix((q,), None if given is None else given[index % len(given), None])
            for index, q in enumerate(own)
        ]


def check(weight: Weight, format: str, dtype: torch.dtype) -> None:
    """Of this rank's part."""
    name, spec = printable(weight.name), FORMATS[format]
    if weight.is_narrow and not is_frozen(weight.tensor):
        *_, outputs, inputs = weight.shape
        outputs //= 2 if weight.name.endswith("gate_up_proj") else 1
        # Servers refuse partial FP8 blocks in experts, or misread them.
        if inputs % spec.length or outputs % spec.height:
            raise ValueError(
                f"{format} needs whole blocks of {spec.height} outputs by {spec.length} inputs; "
                f"{name} has {outputs} by {inputs}"
            )
    elif weight.is_narrow and spec.is_micro and weight.shape[-1] % spec.length:
        raise ValueError(f"{format} needs a multiple of {spec.length} inputs; {name} has {weight.shape[-1]}")
    factors = [factor for adapter in weight.adapters for factor in adapter[:2]]
    for index, tensor in enumerate([weight.tensor, *factors]):
        local = to_local(tensor).detach()
        # A buffer may be a mask of infinities.
        if is_frozen(local) or not local.is_floating_point() or not local.numel():
            continue
        extremes = torch.stack(local.aminmax()).to(weight.dtype_in(dtype))
        if extremes.isnan().any() or (isinstance(tensor, torch.nn.Parameter) and extremes.isinf().any()):
            subject = f"an adapter of {name}" if index else name
            raise ValueError(f"{subject} must be finite in {extremes.dtype}; it has a NaN or an infinity")


def round_weight(weight: Weight, format: str, dtype: torch.dtype) -> tuple[list[Matrix], Tensor]:
    """Also the sums of the squares of the change, and of the values."""
    experts = [None] if len(weight.shape) == 2 else range(weight.shape[0])
    matrices, squares = [], torch.zeros(2, dtype=torch.float64)
    keeps_bytes = is_frozen_in(weight.tensor, format) and not weight.adapters
    for expert in experts:
        if keeps_bytes:
            given = (
                vars(weight.module).get("_narrowgauge_encode_scales", {}).get(weight.name.rpartition(".")[2])
            )
            parts = tuple(part.to("cpu") for part in weight.stored(expert))
            matrices.append(Matrix(parts, None if given is None else given[expert or 0]))
            continue
        values = weight.values(expert)
        values = values if weight.adapters or is_frozen(weight.tensor) else values.to(dtype)
        values = values.cuda() if values.is_cpu and torch.cuda.is_available() else values
        # Servers join q, k and v, which must go on sharing their second scale.
        second = weight.stored(None)[0].decode_scale if expert is None else None
        has_seam = weight.name.endswith("gate_up_proj") and len(values) // 2 % FORMATS[format].height
        pieces = values.chunk(2 if has_seam else 1)
        parts = tuple(
            quantize(piece, format, decode_scale=None if second is None else second.to(piece.device))
            for piece in pieces
        )
        change = torch.cat([part.dequantize() for part in parts]) - values
        squares += torch.stack([change.norm(), values.float().norm()]).cpu().double().square()
        matrices.append(Matrix(tuple(part.to("cpu") for part in parts)))
    return matrices, squares
