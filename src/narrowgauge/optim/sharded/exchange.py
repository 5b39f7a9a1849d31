"""A Muon step on DTensors: directions go to each matrix's owner, and updates come back.

Messages cross one dimension of the mesh at a time. So no new group is needed, and each crossing takes the
best transport for its own ranks.
"""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from narrowgauge import comm
from narrowgauge.optim import matrices
from narrowgauge.optim.batching import Options, Stack, orthogonalize, passes_for
from narrowgauge.optim.kernels import count_tiles
from narrowgauge.optim.sharded import owners, shards
from narrowgauge.optim.sharded.owners import Block, Bucket, Run
from narrowgauge.runtime.compat.eager import foreach_copy_


class _Submesh(NamedTuple):
    """The ranks that share some matrices, as dimensions of a mesh. Other dimensions shard the stack."""

    mesh: DeviceMesh
    position: shards.MeshPosition
    sharded_dims: tuple[int, ...]
    replicated_dims: tuple[int, ...]
    dtype: torch.dtype  # of the messages
    device: torch.device

    def sizes(self, dims: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self.position.sizes[dim] for dim in dims)

    def rank(self, dims: tuple[int, ...]) -> int:
        """Among the ranks along these dimensions."""
        rank = 0
        for dim in dims:
            rank = rank * self.position.sizes[dim] + self.position.coordinate[dim]
        return rank


class _Job(NamedTuple):
    block: Block
    piece: Stack | None  # this rank's
    options: Options


class Exchange:
    """Collects the shared matrices of all groups, so that their work is balanced together."""

    def __init__(self) -> None:
        self._jobs: dict[_Submesh, list[_Job]] = collections.defaultdict(list)

    def add(
        self, parameter: Any, gradient: Tensor, buffer: Tensor, group: Mapping[str, Any], options: Options
    ) -> Iterator[Stack]:
        """Yields the matrices that this rank alone holds, which are left to the caller."""
        mesh, weight = parameter.device_mesh, shards.local(parameter)
        *stack_dims, row_dims, column_dims = shards.shard_dims_of(parameter)
        position = shards.mesh_position(mesh)
        count = len(shards.span(parameter.shape[0], stack_dims[0], *position)) if stack_dims else 1
        if not count or not parameter.numel():
            return
        sharded_dims = tuple(sorted(row_dims + column_dims))
        others = set(sharded_dims).union(*stack_dims)
        replicated_dims = tuple(
            dim for dim, size in enumerate(position.sizes) if size > 1 and dim not in others
        )
        # The iteration starts from bfloat16, which has the range of all our dtypes but this one.
        dtype = torch.float64 if weight.dtype == torch.float64 else torch.bfloat16
        submesh = _Submesh(mesh, position, sharded_dims, replicated_dims, dtype, weight.device)
        shape = parameter.shape[-2:]
        shard_dims = [tuple(map(sharded_dims.index, dims)) for dims in (row_dims, column_dims)]
        out, into = (1, 0) if group["transposed"] else (0, 1)
        holder, grid = submesh.rank(sharded_dims), submesh.sizes(sharded_dims)
        for outputs in matrices.logical_outputs(shape[out], group):
            block = Block(
                count, outputs, (shape[out], shape[into]), (shard_dims[out], shard_dims[into]), grid
            )
            piece, stack = owners.pieces(block)[holder], None
            if all(piece.shape):
                views = (matrices.as_stack(x, group)[:, piece.local_rows] for x in (gradient, buffer, weight))
                scale = matrices.step_scale(len(outputs), shape[into], group)
                stack = Stack(next(views), next(views), next(views), scale)
            if replicated_dims or owners.count_holders(block) > 1:
                self._jobs[submesh].append(_Job(block, stack, options))
            elif stack is not None:
                yield stack

    def run(self) -> None:
        for submesh, jobs in self._jobs.items():
            blocks = tuple(job.block for job in jobs)
            replicas = math.prod(submesh.sizes(submesh.replicated_dims))
            for bucket in owners.plan_buckets(blocks, replicas, owners.BUCKET_ELEMENTS):
                _step(submesh, jobs, bucket)


def _step(submesh: _Submesh, jobs: list[_Job], bucket: Bucket) -> None:
    holders = math.prod(submesh.sizes(submesh.sharded_dims))
    holder, replica = submesh.rank(submesh.sharded_dims), submesh.rank(submesh.replicated_dims)
    held = [
        (run, piece.part(run.start, run.end), jobs[run.block].options)
        for run in bucket.runs
        if (piece := jobs[run.block].piece) is not None
    ]
    messages = torch.empty(holders, bucket.length, dtype=submesh.dtype, device=submesh.device)
    for run, piece, options in held:
        # Every replica advances its own momentum, but only the owner's replica sends the direction.
        direction = None
        if run.owner // holders == replica:
            direction = _within(messages[run.owner % holders], run.offsets[holder], piece.source.shape)
        count, rows, columns = piece.source.shape
        unused = messages.new_empty((count, count_tiles(rows, columns)), dtype=torch.float64)
        passes = passes_for(piece.target, options)
        passes.stage(piece.source, piece.buffer, options.momentum, direction, unused)
    messages = _all_to_all(messages, submesh)
    _orthogonalize_in(messages, [run for run in bucket.runs if run.owner == replica * holders + holder], jobs)
    messages = _all_to_all(messages, submesh)
    for dim in reversed(submesh.replicated_dims):
        messages = comm.all_gather(messages, group=submesh.mesh.get_group(dim))
    for run, piece, options in held:
        update = _within(messages[run.owner], run.offsets[holder], piece.target.shape)
        passes_for(piece.target, options).apply(update, piece.scale, options.descent, piece.target)


def _all_to_all(messages: Tensor, submesh: _Submesh) -> Tensor:
    """From a message for each holder to one from each."""
    grid = messages.view(*submesh.sizes(submesh.sharded_dims), -1)
    for axis, dim in enumerate(submesh.sharded_dims):
        grid = comm.all_to_all(grid, scatter_dim=axis, gather_dim=axis, group=submesh.mesh.get_group(dim))
    return grid.view(messages.shape)


def _orthogonalize_in(messages: Tensor, runs: list[Run], jobs: list[_Job]) -> None:
    """Replace each piece of these runs' directions with that piece of their updates."""
    stacks, apart, together = collections.defaultdict(list), [], []
    for run in runs:
        (block, _, options), count = jobs[run.block], run.end - run.start
        whole = messages.new_empty((count, len(block.outputs), block.shape[1]))
        stacks[Options(options.steps, options.backend, options.use_syrk)].append(Stack(whole, None, whole))
        for holder, (piece, offset) in enumerate(zip(owners.pieces(block), run.offsets, strict=True)):
            if all(piece.shape):
                apart.append(_within(messages[holder], offset, (count, *piece.shape)))
                together.append(whole[:, piece.rows, piece.columns])
    if runs:
        foreach_copy_(together, apart)
        for options, alike in stacks.items():
            orthogonalize(alike, options)
        foreach_copy_(apart, together)


def _within(message: Tensor, offset: int, shape: tuple[int, ...]) -> Tensor:
    return message[offset : offset + math.prod(shape)].view(shape)
