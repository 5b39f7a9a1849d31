"""SwiGLU's backward pass and then its casts, for back ends that have no kernel for both."""

from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.moe.kernels import BackwardCasts, Hidden, empty_activations, kernels
from narrowgauge.quant.blockwise.cast import cast_fp8


def swiglu_backward_fp8(
    backend: str,
    grad: Tensor,
    hidden: Hidden,
    row_weights: Tensor,
    blocks: RowBlocks,
    out: BackwardCasts,
    rule: str,
) -> Tensor:
    grad_hidden = [part.new_empty(part.shape) for part in hidden]
    activations = None if out.activations is None else empty_activations(hidden)
    grad_weights = kernels(backend).swiglu_backward(grad, hidden, row_weights, grad_hidden, activations)
    if out.by_token or out.by_channel:
        for index, part in enumerate(grad_hidden):
            rows = out.by_token.split(len(hidden))[index] if out.by_token else None
            columns = out.by_channel[index] if out.by_channel else None
            cast_fp8(part, rows, columns, backend=backend, blocks=blocks, rule=rule)
    if activations is not None:
        cast_fp8(activations, None, out.activations, backend=backend, blocks=blocks, rule=rule)
    return grad_weights
