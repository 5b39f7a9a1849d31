"""The differentiable grouped product, for any recipe: as custom ops, and directly for plain eager calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowgauge.core.groups import RowBlocks, empty_blocks, plan_blocks
from narrowgauge.core.replay import Shortcut
from narrowgauge.core.tracing import differentiate_first_result, is_observed, refuse_transforms
from narrowgauge.gemm.products import products
from narrowgauge.gemm.recipes import RECIPES


class Call:
    """All that follows from the tensors' layouts and the caller's options."""

    def __init__(
        self,
        options: tuple[Any, ...],  # `_forward`'s
        input_dtype: torch.dtype | None,  # to convert x and w to
        bias_dtype: torch.dtype | None,
        is_observed: bool,
    ) -> None:
        self.options, self.is_observed = options, is_observed
        self.input_dtype, self.bias_dtype = input_dtype, bias_dtype
        # The rest is for direct calls, and the first one works it out.
        self.passes: _Passes | None = None


class _Passes(NamedTuple):
    forward: Shortcut
    backward: Shortcut
    backward_options: tuple[Any, ...]
    keeps_inputs: bool


def grouped_mm(x: Tensor, w: Tensor, bias: Tensor | None, offs: Tensor, call: Call) -> Tensor:
    if call.input_dtype is not None:
        x, w = x.to(call.input_dtype), w.to(call.input_dtype)
    if bias is not None and call.bias_dtype is not None:
        bias = bias.to(call.bias_dtype)
    if call.is_observed:
        refuse_transforms("grouped_mm", x, w, bias)
        return _forward_op(x, w, bias, offs, *call.options)[0]
    if call.passes is None:
        options = _backward_options(x, w, bias, call.options)
        shortcuts = Shortcut(_direct_forward, call.options), Shortcut(_direct_backward, options)
        call.passes = _Passes(*shortcuts, options, _keeps_inputs(call.options[0]))
    return _apply_directly(x, w, bias, (offs, call.passes))


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    offs: Tensor,
    recipe: str,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    keep_x: bool,
    keep_w: bool,
    backend: str,
) -> list[Tensor]:
    """The output, the table of row blocks, and the recipe's copies for backward."""
    blocks = plan_blocks(offs, x.shape[0], backend)
    out = x.new_empty((blocks.rows, w.shape[2]), dtype=out_dtype)
    kept = RECIPES[recipe].empty_kept(x, w, blocks, keep_x, keep_w)
    RECIPES[recipe].forward(x, w, bias, blocks, dtype, out, kept, backend)
    return [out, blocks.table, *kept]


def _forward_shapes(x: Tensor, w: Tensor, bias: Tensor | None, offs: Tensor, *options: Any) -> list[Tensor]:
    recipe, _, out_dtype, keep_x, keep_w, _ = options
    blocks = empty_blocks(offs, x.shape[0])
    out = x.new_empty((blocks.rows, w.shape[2]), dtype=out_dtype)
    return [out, blocks.table, *RECIPES[recipe].empty_kept(x, w, blocks, keep_x, keep_w)]


def _backward(
    grad: Tensor,
    saved: list[Tensor],
    recipe: str,
    backend: str,
    groups: int,
    inputs: int,
    transposed: bool,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The gradients of those among x, w and bias that have a dtype."""
    blocks = RowBlocks(saved[0], grad.shape[0], groups)
    dx, dw, dbias = _empty_gradients(grad, groups, inputs, transposed, x_dtype, w_dtype, bias_dtype)
    if dx is not None or dw is not None:
        RECIPES[recipe].backward(grad, blocks, saved[1:], dx, dw, backend)
    if dbias is not None:
        products(backend).sum_groups(grad, blocks, dbias)
    return [gradient for gradient in (dx, dw, dbias) if gradient is not None]


def _backward_shapes(
    grad: Tensor, saved: list[Tensor], recipe: str, backend: str, *wanted: Any
) -> list[Tensor]:
    return [gradient for gradient in _empty_gradients(grad, *wanted) if gradient is not None]


def _empty_gradients(
    grad: Tensor, groups: int, inputs: int, transposed: bool, *dtypes: torch.dtype | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows, outputs = grad.shape
    # In w's own layout, or autograd would copy it.
    w_shape = (groups, outputs, inputs) if transposed else (groups, inputs, outputs)
    dx, dw, dbias = [
        None if dtype is None else grad.new_empty(shape, dtype=dtype)
        for shape, dtype in zip(((rows, inputs), w_shape, (groups, outputs)), dtypes, strict=True)
    ]
    return dx, dw.mT if transposed and dw is not None else dw, dbias


def _backward_options(x: Tensor, w: Tensor, bias: Tensor | None, options: Sequence[Any]) -> tuple[Any, ...]:
    (recipe, *_, backend), (groups, inputs, _), (_, down, across) = options, w.shape, w.stride()
    dtypes = [t.dtype if t is not None and t.requires_grad else None for t in (x, w, bias)]
    return recipe, backend, groups, inputs, bool(down < across), *dtypes


def _keeps_inputs(recipe: str) -> bool:
    return RECIPES[recipe].INPUT_DTYPE is not None


def _save(ctx: Any, arguments: tuple[Any, ...], results: list[Tensor]) -> None:
    x, w, bias, _, *options = arguments
    ctx.save_for_backward(*results[1:], *((x, w) if _keeps_inputs(options[0]) else ()))
    ctx.options = _backward_options(x, w, bias, options)


def _gradients_of_leaves(ctx: Any, grad: Tensor | None, shortcut: Shortcut | None) -> list[Tensor | None]:
    if grad is None:
        return [None] * 3
    if torch.is_grad_enabled():
        raise RuntimeError("grouped_mm has no second derivative, so its backward needs create_graph=False")
    saved = ctx.saved_tensors
    if shortcut is None or (gradients := shortcut.repeat((grad, *saved))) is None:
        dense = grad if grad.layout == torch.strided else grad.to_dense()
        if is_observed(grad):
            gradients = _backward_op(dense, list(saved), *ctx.options)
        elif shortcut is None:
            gradients = _backward(dense, list(saved), *ctx.options)
        else:
            gradients = shortcut.run((dense, *saved))
    wanted = iter(gradients)
    return [None if dtype is None else next(wanted) for dtype in ctx.options[-3:]]


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_gradients_of_leaves(ctx, grad, None), *[None] * 7


def _direct_forward(tensors: list[Tensor], options: tuple[Any, ...]) -> list[Tensor]:
    x, w, offs, *bias = tensors
    return _forward(x, w, bias[0] if bias else None, offs, *options)


def _direct_backward(tensors: list[Tensor], options: tuple[Any, ...]) -> list[Tensor]:
    grad, *saved = tensors
    return _backward(grad, saved, *options)


class _Direct(torch.autograd.Function):
    """Autograd is shown only the differentiable arguments, since it spends time on each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, rest: tuple[Tensor, _Passes]) -> Tensor:
        offs, (shortcut, ctx.shortcut, ctx.options, keeps_inputs) = rest
        tensors = (x, w, offs) if bias is None else (x, w, offs, bias)
        out, *saved = shortcut.repeat(tensors) or shortcut.run(tensors)
        ctx.save_for_backward(*saved, *((x, w) if keeps_inputs else ()))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd traces this.
        return *_gradients_of_leaves(ctx, grad, None if torch.compiler.is_compiling() else ctx.shortcut), None


# `Function.apply` adds only what transforms need, and those are observers.
_apply_directly = super(torch.autograd.Function, _Direct).apply
_forward_op = torch.library.custom_op("narrowgauge::grouped_mm", _forward, mutates_args=())
_forward_op.register_fake(_forward_shapes)
differentiate_first_result(_forward_op, _save, _differentiate)
_backward_op = torch.library.custom_op("narrowgauge::grouped_mm_backward", _backward, mutates_args=())
_backward_op.register_fake(_backward_shapes)
