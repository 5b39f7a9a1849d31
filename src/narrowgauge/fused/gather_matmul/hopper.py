"""On Hopper, a few blocks gather the rows while the others start the usual GEMM on those that have come."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import BLOCK, ceil_div
from narrowgauge.core.launch import Launch, launch
from narrowgauge.core.panels import Panels
from narrowgauge.fused import plans
from narrowgauge.fused.gather_matmul.fetching import fetch
from narrowgauge.gemm.hopper import launchers
from narrowgauge.gemm.hopper.bf16 import hopper_bf16_gemm
from narrowgauge.gemm.hopper.descriptors import empty_addressable, is_addressable, ragged
from narrowgauge.gemm.hopper.fp8 import hopper_fp8_gemm
from narrowgauge.gemm.hopper.ring import LAUNCH_REGISTERS, TILE_WIDTH
from narrowgauge.gemm.schedule import PROGRESS_LANES
from narrowgauge.gemm.tiles import hopper_tiles


class Product(NamedTuple):
    """Of shards that take turns. Any copy of an operand has been made."""

    kernel: triton.KernelInterface
    operands: tuple[Any, Any]
    factors: tuple[Any, ...]  # the kernel's arguments between its output and its bias
    out: Tensor
    shards: int

    @property
    def tiles(self) -> int:
        rows, columns = self.out.shape
        return self.shards * ceil_div(rows // self.shards, BLOCK) * ceil_div(columns, TILE_WIDTH.value)

    def run(self, first: int, end: int, blocks: int, band: int, progress: Tensor | None = None) -> None:
        out, (rows, columns) = self.out, self.out.shape
        arguments = (
            *(*self.operands, ragged(out, columns, out.stride(0), 64, 128), *self.factors, None, None),
            *(self.shards, rows // self.shards, columns, progress, first, end),
        )
        constants = (hopper_tiles(out.itemsize).stages, band, False)
        call = Launch(self.kernel, min(end - first, blocks), arguments, constants, registers=LAUNCH_REGISTERS)
        launch(out.device, call._replace(early=progress is not None))


def bf16_product(a: Tensor, b: Tensor, out: Tensor, shards: int) -> Product:
    return Product(hopper_bf16_gemm, launchers.bf16_operands(a, b), (len(b), None, None), out, shards)


def fp8_product(a: Panels, b: Panels, out: Tensor, shards: int) -> Product:
    return Product(hopper_fp8_gemm, launchers.fp8_operands(a, b), (a.scale, b.scale), out, shards)


def bf16(transport: Symmetric, a: Tensor, b: Tensor, out: Tensor) -> None:
    whole, ranks = a.new_empty((len(out), a.shape[1])), transport.workspace.ranks
    _overlap(transport, a, whole, None, out, lambda target: bf16_product(whole, b, target, ranks))


def fp8(transport: Symmetric, a: Tensor, codes: Tensor, left: Panels, right: Panels, out: Tensor) -> None:
    ranks = transport.workspace.ranks
    _overlap(transport, a, codes, left.scale, out, lambda target: fp8_product(left, right, target, ranks))


def _overlap(
    transport: Symmetric,
    a: Tensor,
    whole: Tensor,
    scales: Tensor | None,
    out: Tensor,
    prepare: Callable[[Tensor], Product],
) -> None:
    """The second launch of the product takes the fetchers' SMs too."""
    blocks = transport.workspace.blocks
    fetchers, progress = plans.count_fetchers(blocks), a.new_empty(PROGRESS_LANES.value, dtype=torch.int32)
    if not out.numel():
        fetch(transport, a, whole, scales, progress, fetchers)
        return
    product = prepare(out if is_addressable(out) else empty_addressable(out))
    early, band = plans.count_early_tiles(len(out), product.tiles, blocks), min(plans.band(blocks), 8)
    fetch(transport, a, whole, scales, progress, fetchers)
    product.run(0, early, blocks - fetchers, band, progress)
    product.run(early, product.tiles, blocks, band)
    if product.out is not out:
        out.copy_(product.out)
