"""The casts that are timed: ours, and torchao's references under torch.compile."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from narrowgauge.bench.groups import ragged_ends
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.formats import FORMATS, NVFP4_RANGE
from narrowgauge.core.operand import empty_micro
from narrowgauge.core.quantized import Quantized
from narrowgauge.quant import quantize
from narrowgauge.quant.micro.cast import Job, cast_micro

GROUPS = 128


class Contender(NamedTuple):
    name: str
    format: str
    call: Callable[[], Any]
    orientations: int = 1
    # A peer's result as a Quantized. Ours are held to the reference's bits instead.
    wrap: Callable[[Any], Quantized] | None = None

    def bytes_moved(self, x: torch.Tensor) -> float:
        """One read of x, and the elements and scales written. Padding and a second read count for nothing."""
        spec = FORMATS[self.format]
        written = 1 / spec.element.per_byte + spec.scale.itemsize / spec.length
        return x.numel() * (x.element_size() + self.orientations * written)


def ours(x: torch.Tensor) -> Iterator[Contender]:
    def contender(name: str, format: str, **options: Any) -> Contender:
        swizzle = FORMATS[format].is_micro
        return Contender(f"{format} {name}", format, lambda: quantize(x, format, swizzle=swizzle, **options))

    scale, offs = _decode_scale(x), x.new_tensor(ragged_ends(len(x), GROUPS, seed=0), dtype=torch.int32)
    yield contender("rows", "fp8_1x128")
    yield contender("rows", "mxfp8")
    yield contender("columns", "mxfp8", dim=-2)
    yield Contender("mxfp8 both", "mxfp8", lambda: _cast_both(x), orientations=2)
    yield contender("rows", "mxfp8_e5m2")
    yield contender("rows", "mxfp4")
    yield contender("columns", "mxfp4", dim=-2)
    yield contender("rows", "nvfp4", decode_scale=scale)
    yield contender("columns", "nvfp4", dim=-2, decode_scale=scale)
    yield contender(f"{GROUPS} groups", "nvfp4", offs=offs, decode_scale=scale.repeat(GROUPS))
    yield contender("rows, scale computed", "nvfp4")
    yield contender(f"{GROUPS} groups, scales computed", "nvfp4", offs=offs)
    yield contender("rows, a scale for each", "nvfp4", per_row=True)
    yield contender("rows, four over six", "nvfp4", rule="four_over_six", decode_scale=scale * 448 / 256)


def torchao(x: torch.Tensor) -> Iterator[Contender]:
    """Their scales are not swizzled."""
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    def contender(name: str, format: str, cast: Callable[..., Any], **fields: Any) -> Contender:
        compiled, spec = torch.compile(cast), FORMATS[format]

        def wrap(result: tuple[torch.Tensor, torch.Tensor]) -> Quantized:
            scale, data = result[0].view(spec.scale), result[1].view(spec.element.dtype)
            q = Quantized(data=data, scale=scale.view(len(data), -1), format=format, **fields)
            return q.mT if name == "columns" else q

        return Contender(f"torchao {format} {name}", format, lambda: compiled(x), wrap=wrap)

    e4m3, rceil, scale = torch.float8_e4m3fn, ScaleCalculationMode.RCEIL, _decode_scale(x)
    yield contender("rows", "mxfp8", lambda x: to_mx(x, e4m3, 32, rceil))
    yield contender("columns", "mxfp8", lambda x: to_mx(x.T.contiguous(), e4m3, 32, rceil))
    yield contender("rows", "nvfp4", lambda x: nvfp4_quantize(x, 16, scale), decode_scale=scale)


def _cast_both(x: torch.Tensor) -> list[torch.Tensor]:
    """The cast that training on MXFP8 operands makes."""
    rows, columns = (empty_micro(x, x.shape, "mxfp8", dim, None, True) for dim in (-1, -2))
    cast_micro(Job(x, rows, columns, "rceil", x.dtype), choose_backend(x.device))
    return [*rows[:2], *columns[:2]]


def _decode_scale(x: torch.Tensor) -> torch.Tensor:
    return x.abs().max().float() / NVFP4_RANGE
