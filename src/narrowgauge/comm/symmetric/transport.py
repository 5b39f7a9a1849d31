"""From tensors to launches of the collectives' kernels."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from narrowgauge.comm import traffic
from narrowgauge.comm.calls import Call, Ragged, make_tag
from narrowgauge.comm.kernels.dense import portable_barrier, portable_gather, portable_reduce
from narrowgauge.comm.kernels.ragged import portable_ragged_all_to_all
from narrowgauge.comm.symmetric import heuristics
from narrowgauge.comm.symmetric.workspace import Workspace
from narrowgauge.comm.views import as_flat
from narrowgauge.core.elements import writes_fp8
from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.launch import Launch, launch

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Input(NamedTuple):
    tensor: Tensor  # dense and aligned
    offsets: Tensor | None  # if peers can read it in place
    identity: Hashable


class Symmetric:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.rank, self.ranks = workspace, workspace.rank, workspace.ranks

    @traffic.counted(traffic.of_dense)
    def dense(self, x: Tensor, call: Call) -> Tensor:
        ranks = self.workspace.ranks
        source, shape = self.prepare(x, call.wire), call.chunk_shape(x.shape, ranks)
        out = x.new_empty(call.result_shape(x.shape, ranks))
        count = math.prod(shape)
        # Where the ranks' chunks interleave in memory, the length of each contiguous run.
        dims = (call.scatter_dim, call.gather_dim)
        runs = [None if dim is None or ranks == 1 else math.prod(shape[dim:]) for dim in dims]
        runs = [None if not count or run == count else run for run in runs]
        x_words, out_words, (count, x_run, out_run) = _as_words(source.tensor, out, [count, *runs], call)
        two_shot = dims == (None, None) and heuristics.is_two_shot(ranks, x.nbytes, call.wire)
        config = heuristics.choose_config(
            ranks,
            x_words.itemsize,
            scatters=call.scatter_dim is not None,
            op=call.op,
            two_shot=two_shot,
            wire=call.wire,
            native=writes_fp8(x.device),
            is_aligned=not any(size % 16 for size in (count, x_run or 0, out_run or 0)),
        )
        gathers = call.gather_dim is not None
        arguments = (x_words, out_words, count, x_run, out_run if gathers else call.src)
        tag = self.make_tag(call.name, x.dtype, x.shape, call, source.identity)
        kernel = portable_gather if gathers else portable_reduce
        self.launch_rounds(kernel, arguments, source, tag, ceil_div(count, config.block_cols), config)
        return out

    @traffic.counted(traffic.of_ragged)
    def ragged(self, x: Tensor, splits: Tensor, capacity: int, call: Ragged) -> tuple[Tensor, Tensor]:
        space, wire, source = self.workspace, call.wire, self.prepare(x, call.wire)
        out, out_splits = x.new_empty((capacity, *x.shape[1:])), splits.new_empty(space.ranks)
        x_words, out_words, (width,) = _as_words(
            source.tensor, out, [math.prod(x.shape[1:])], Call(wire=wire)
        )
        if source.offsets is not None and not x.numel():
            # The peers' rows are found from this address, and a tensor without elements has none.
            start = int(x.storage_offset()) * x.itemsize // x_words.itemsize
            x_words = x_words.new_empty(0).set_(x.untyped_storage())[start:]
        config = heuristics.choose_config(
            space.ranks,
            x_words.itemsize,
            scatters=True,
            wire=wire,
            native=writes_fp8(x.device),
            is_aligned=width % 16 == 0,
        )
        tag = self.make_tag(call.name, x.dtype, x.shape[1:], call, source.identity)
        longest = heuristics.longest_round(config) if source.offsets is None else 1
        arguments = (
            *(x_words, splits.contiguous(), out_words, out_splits, len(x), capacity, width),
            *(space.state, source.offsets, tag, longest),
        )
        self.launch_tiles(portable_ragged_all_to_all, space.blocks, arguments, config, call.gathers)
        return out, out_splits

    def barrier(self, tag: int, out: Tensor) -> None:
        """A barrier between the ranks' streams. After a fault, it fills the bytes of `out` with NaN."""
        self.launch(Launch(portable_barrier, 1, (out, len(out), self.workspace.state, tag), stages=1))

    def prepare(self, x: Tensor, wire: str | None = None) -> Input:
        """A wire stages its codes whatever the input."""
        if not x.is_contiguous() or x.storage_offset() * x.itemsize % 16 or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        allocation, identity = self.workspace.find(x) if wire is None else (None, None)
        return Input(x, None if allocation is None else allocation.offsets, identity)

    def make_tag(self, name: str, dtype: torch.dtype, *others: Hashable) -> int:
        return make_tag(name, dtype, self.workspace.blocks, *others)

    def launch_rounds(
        self,
        kernel: triton.KernelInterface,
        arguments: tuple[object, ...],
        source: Input,
        tag: int,
        tile_rows: int,
        config: heuristics.CollectiveConfig,
    ) -> None:
        schedule = heuristics.schedule_rounds(
            config, tile_rows, self.workspace.blocks, source.offsets is None
        )
        arguments += (self.workspace.state, source.offsets, tag, schedule.tiles, schedule.round_length)
        self.launch_tiles(kernel, schedule.programs, arguments, config)

    def launch_tiles(
        self, kernel: triton.KernelInterface, blocks: int, arguments: tuple[object, ...], *constants: object
    ) -> None:
        """Unless told that a block has an SM's registers to itself, ptxas may spill to fit two."""
        self.launch(
            Launch(kernel, blocks, arguments, constants, heuristics.WARPS, 1, 2048 // heuristics.WARPS)
        )

    def launch(self, call: Launch) -> None:
        self.workspace.enter()
        launch(self.workspace.device, call)


def _as_words(x: Tensor, out: Tensor, sizes: list[Any], call: Call) -> tuple[Tensor, Tensor, list[Any]]:
    """Pure copies use the widest integers that divide these sizes, so that all dtypes share kernels."""
    if call.op is not None or call.wire is not None:
        return x, out, sizes
    word = math.gcd(4, *(size * x.itemsize for size in sizes if size))
    in_words = [size and size * x.itemsize // word for size in sizes]
    return as_flat(x, _WORDS[word]), as_flat(out, _WORDS[word]), in_words
