"""Tensor-parallel Newton-Schulz: each rank keeps its columns of X, and the ranks all-reduce `X X^T`."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowgauge.comm.calls import Call
from narrowgauge.comm.members import find_member
from narrowgauge.optim import heuristics
from narrowgauge.optim.batching import Options, passes_for
from narrowgauge.optim.iteration import finish_step, gram_matrix
from narrowgauge.optim.kernels import count_tiles, kernels


def orthogonalize_shards(x: Tensor, dim: int, group: str, options: Options) -> Tensor:
    """For this rank's part of a stack that is sharded along `dim`, which is -1 or -2."""
    out = x.new_empty(x.shape)
    source, target = (x, out) if dim == -1 else (x.mT, out.mT)
    matrices, rows, _ = source.shape
    member = find_member(group)
    transport = member.transport(x.device, options.backend)
    # torch.distributed would round after each rank's term, which steep coefficients amplify.
    least = torch.float32 if member.kernels(x.device, options.backend) is None else torch.bfloat16

    def reduce(tensor: Tensor, op: str) -> Tensor:
        call = Call(op=op, about=(matrices, rows, dim, x.dtype, options.steps))
        return transport.dense(tensor.to(torch.promote_types(tensor.dtype, least)), call).to(tensor.dtype)

    if not matrices * rows:
        # Ranks that have something must not be left waiting.
        reduce(x.new_zeros(1, dtype=torch.float64), "sum")
        return out
    # Ranks must make the same batches, whatever their numbers of columns.
    size = heuristics.batch_size(matrices, rows, rows)
    with torch.autocast(x.device.type, enabled=False):
        for batch in zip(source.split(size), target.split(size), strict=True):
            _run(*batch, reduce, options)
    return out


def _run(source: Tensor, target: Tensor, reduce: Callable[[Tensor, str], Tensor], options: Options) -> None:
    matrices, rows, columns = source.shape
    if not columns:
        # A column of zeros adds nothing, and takes this rank through the same calls as the others.
        source, columns = source.new_zeros((matrices, rows, 1)), 1
        target = torch.empty_like(source)
    if source.dtype == torch.float64:
        # Its range is wider than bfloat16's.
        largest = reduce(source.abs().amax((1, 2), keepdim=True), "max")
        source = (source / largest.clamp(min=torch.finfo(source.dtype).tiny)).bfloat16()
    shape, passes = (matrices, *heuristics.padded(rows, columns)), kernels(options.backend)
    config = heuristics.choose_config(*shape, options.steps, options.backend, options.use_syrk, standard=True)
    x = source.new_empty(shape, dtype=torch.bfloat16)
    sum_squares = source.new_empty((matrices, count_tiles(*shape[1:])), dtype=torch.float64)
    passes.stage(source, None, None, x, sum_squares)
    total = reduce(sum_squares.sum(1), "sum")
    sum_squares.zero_()[:, 0] = total
    passes.normalize(x, sum_squares, 1.0, x)
    for step in config.steps:
        x = finish_step(x, reduce(gram_matrix(x, config), "sum"), step, config)
    passes_for(target, options).apply(x, 1.0, None, target)
