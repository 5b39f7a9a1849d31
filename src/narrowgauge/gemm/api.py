"""The public grouped GEMMs: their checks, and how they follow autocast."""

import math

import torch

from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import Shaped, check_choice, check_device, check_dtype, check_shape, check_tensor
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.groups import MAX_ROWS, check_offs, check_row_count
from narrowgauge.core.operand import BF16
from narrowgauge.core.quantized import Quantized, has_row_scales
from narrowgauge.gemm import scaled
from narrowgauge.gemm.choice import resolve_recipe
from narrowgauge.gemm.grouped_linear import Inputs, Options, grouped_linear
from narrowgauge.gemm.lora import DenseFactors
from narrowgauge.gemm.weights import (
    Weight,
    as_weight,
    check_weight,
    is_own_cast,
    keeps_casts,
    storage_of,
    to_tensors,
)
from narrowgauge.quant import recipe as recipes
from narrowgauge.quant.frozen import Frozen
from narrowgauge.runtime.plans import planned
from narrowgauge.runtime.tracing import autocast_dtype

RECIPES = recipes.NAMES


def grouped_mm(
    x: torch.Tensor,
    w: torch.Tensor | Quantized,
    offs: torch.Tensor,
    *,
    recipe: str = "fp8",
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    exact: bool = False,
) -> torch.Tensor:
    """Multiply each group of rows by its own matrix: `out[rows of g] = x[rows of g] @ w[g] + bias[g]`.

    Differentiable in `x`, `w` and `bias`. Rows past the last offset are zero in the output and in x's
    gradient, and are never part of a scale or a sum.

    Args:
        x: (M, K), bfloat16, float16 or float32, with any strides.
        w: (G, K, N), in x's dtype unless autocast is on. Pass `weight.mT` for a (G, N, K) parameter.
            A `Quantized` is frozen, and only its own bytes are held.
        offs: (G,) int32 group ends on x's device. Groups may have any size, zero included.
        recipe: "fp8", "mxfp8" or "bf16": the format of the operands in all three GEMMs. "nvfp4" rounds
            x and w, and passes gradients straight through. "nvfp4a16" does so for w alone, and "mxfp4" for w
            beside x in FP8. "auto" chooses by the shapes.
        bias: (G, N), added in float32.
        out_dtype: Defaults to x's dtype, or to autocast's.
        exact: Multiply MXFP8's own values, in bfloat16, rather than fold its scales for FP8 tensor cores.
            Likewise for "mxfp4", and a frozen w that is not in 128x128 blocks. Nothing else is folded.
    """
    check_tensor("offs", offs, [torch.int32])
    return multiply(x, as_weight("w", w), offs, recipe, bias, out_dtype, exact, in_layer=False)


def multiply(
    x: torch.Tensor,
    w: Weight,
    offs: torch.Tensor | None,
    recipe: str,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    exact: bool,
    *,
    in_layer: bool,
    lora: DenseFactors | None = None,
) -> torch.Tensor:
    """Without `offs` it is a dense layer, which may have `lora`. `in_layer` makes `cast_weights` apply."""
    check_tensor("x", x)
    autocast, backend = autocast_dtype(x.device), choose_backend(x.device)
    keeps_w = keeps_casts(w, in_layer=in_layer)
    state = (autocast, torch.is_grad_enabled(), in_layer, keeps_w, backend)
    options = _check(x, w, offs, bias, lora, recipe, out_dtype, exact, *state)
    x = x if x.dim() == 2 else x.contiguous()
    data, scale, decode_scale, codes = to_tensors(w)
    if (resolved := recipes.RECIPES[options.recipe]).is_bf16:
        is_cast_later = in_layer or scale is not None or resolved.has_fp4_weights
        x, data = x.bfloat16(), data if is_cast_later else data.bfloat16()
    if bias is not None and autocast is not None:
        bias = bias.to(autocast)
    a, b = (None, None) if lora is None else (lora.a, lora.b)
    return grouped_linear(Inputs(x, data, bias, offs, scale, decode_scale, codes, a, b), options)


@planned
def _check(
    x: torch.Tensor,
    w: Weight,
    offs: torch.Tensor | None,
    bias: torch.Tensor | None,
    lora: DenseFactors | None,
    recipe: str,
    out_dtype: torch.dtype | None,
    exact: bool,
    autocast: torch.dtype | None,
    training: bool,
    in_layer: bool,
    keeps_w: bool,
    backend: str,
) -> Options:
    check_choice("recipe", recipe, RECIPES)
    check_weight("w", w)
    rows = math.prod(x.shape[:-1])
    if offs is None:
        _check_dense_operands(x, w, lora)
        check_row_count(rows, 1)
    else:
        _check_operands(x, w, offs)
    _check_weight_size(w)
    if bias is not None:
        check_tensor("bias", bias)
        check_shape("bias", bias, G=w.shape[0], N=w.shape[2])
        check_device("bias", bias, x.device)
    if autocast is None and not isinstance(w, Frozen):
        check_dtype("w, like x outside autocast,", w.dtype, [x.dtype])
    dtype = autocast or x.dtype
    out_dtype = dtype if out_dtype is None else out_dtype
    check_dtype("out_dtype", out_dtype)
    name = resolve_recipe(recipe, exact, [w], rows, backend)
    resolved = recipes.RECIPES[name]
    is_w_cast = resolved.w.rowwise != BF16 or (in_layer and not is_own_cast(w, resolved))
    return Options(
        name,
        via=dtype,
        out_dtype=out_dtype,
        groups=w.shape[0],
        keeps_x_cast=training and w.requires_grad and not resolved.is_bf16,
        keeps_w_cast=training and x.requires_grad and is_w_cast and keeps_w,
        may_reuse=in_layer,
        storage=storage_of(w),
        lora_scale=1.0 if lora is None else lora.scale,
        backend=backend,
    )


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized,
    bias: torch.Tensor | None = None,
    *,
    recipe: str = "fp8",
    exact: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.linear` in a recipe: (..., K) by (N, K), plus (N,), gives (..., N)."""
    return adapted_linear(x, weight, bias, None, recipe, exact)


def adapted_linear(
    x: torch.Tensor,
    weight: torch.Tensor | Quantized,
    bias: torch.Tensor | None,
    lora: DenseFactors | None,
    recipe: str,
    exact: bool,
) -> torch.Tensor:
    """`linear` with an adapter's term in its epilogues, for which x and any autocast must be bfloat16."""
    check_tensor("x", x)
    if isinstance(weight, Quantized):
        w = as_weight("weight", weight, dims=2).mT
    else:
        check_tensor("weight", weight)
        check_shape("weight", weight, N=None, K=None)
        if autocast_dtype(x.device) is None:
            check_dtype("weight, like x outside autocast,", weight.dtype, [x.dtype])
        w = weight.mT[None]
    if bias is not None:
        check_tensor("bias", bias)
        check_shape("bias", bias, N=w.shape[2])
        bias = bias[None]
    return multiply(x, w, None, recipe, bias, None, exact, in_layer=False, lora=lora)


def scaled_grouped_mm(
    qx: Quantized, qw: Quantized, offs: torch.Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> torch.Tensor:
    """`grouped_mm` on operands that are already cast along K. Not differentiable.

    The two FP8 formats mix with each other, and so do the MX formats and NVFP4, which are never folded.

    Args:
        qx: (M, K), cast with `dim=-1`.
        qw: (G, K, N), cast with `dim=-2`. Square blocks serve either direction.
        offs: (G,) int32 group ends on the operands' device. On Blackwell, pass `qx.offs` itself.
        out_dtype: bfloat16, float16 or float32.
    """
    for name, operand, dim in (("qx", qx, -1), ("qw", qw, -2)):
        if not isinstance(operand, Quantized):
            raise TypeError(
                f"{name} must be a Quantized, as ng.quantize returns; got {type(operand).__name__}"
            )
        if operand.dim != dim and FORMATS[operand.format].height == 1:
            raise ValueError(f"{name} must be cast along K, with dim={dim}; got dim={operand.dim}")
        if operand.dim == -2 and operand.offs is not None:
            raise ValueError(f"{name} was padded by a cast with offs and dim=-2; cast it along K instead")
    if FORMATS[qx.format].is_micro != FORMATS[qw.format].is_micro:
        raise ValueError(
            "qx and qw must both be blockwise FP8, or both MX or NVFP4, for their blocks to line up; "
            f"got {qx.format} and {qw.format}"
        )
    if has_row_scales(qw):
        raise ValueError("qw must have one second scale for each matrix; got one for each row, from per_row")
    _check_operands(qx, qw, offs, names=("qx", "qw"))
    _check_weight_size(qw)
    check_dtype("out_dtype", out_dtype)
    return scaled.grouped_mm(qx, qw, offs, out_dtype, choose_backend(offs.device))


def warm_up(
    w: torch.Tensor | Quantized,
    *,
    recipe: str = "fp8",
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    exact: bool = False,
) -> None:
    """Compile what `grouped_mm` needs for these arguments, forward and backward, at any token count.

    Call it under the autocast and gradient mode of the real calls. It assumes contiguous rows and, in
    gradient mode, an x that needs a gradient. No `.grad` or random state changes. Beside a frozen w, it
    assumes an x in bfloat16.
    """
    if not isinstance(w, Quantized):
        check_tensor("w", w)
        w = w.detach().requires_grad_(w.requires_grad)
    check_shape("w", w, G=None, K=None, N=None)
    if isinstance(bias, torch.Tensor):
        bias = bias.detach().requires_grad_(bias.requires_grad)
    offs = torch.full(w.shape[:1], 2, dtype=torch.int32, device=w.device)
    autocast = autocast_dtype(w.device)
    # Under autocast, activations arrive in either dtype.
    for dtype in (getattr(w, "dtype", torch.bfloat16),) if autocast is None else (autocast, torch.float32):
        x = offs.new_zeros((2, w.shape[1]), dtype=dtype, requires_grad=True)
        out = grouped_mm(x, w, offs, recipe=recipe, bias=bias, out_dtype=out_dtype, exact=exact)
        if out.requires_grad:
            out.backward(torch.zeros_like(out))


def _check_operands(
    x: Shaped,
    w: Shaped,
    offs: torch.Tensor,
    names: tuple[str, str] = ("x", "w"),
) -> None:
    check_shape(names[0], x, M=None, K=None)
    check_shape(names[1], w, G=None, K=x.shape[1], N=None)
    check_device(names[1], w, x.device)
    check_offs(offs, x, w.shape[0])


def _check_dense_operands(x: torch.Tensor, w: Weight, lora: DenseFactors | None) -> None:
    check_device("weight", w, x.device)
    _, inputs, outputs = w.shape
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise ValueError(f"x must have shape (..., K={inputs}); got {tuple(x.shape)}")
    if lora is not None:
        check_dtype("x, beside an adapter,", x.dtype, [torch.bfloat16])
        check_shape("the adapter's A", lora.a, r=None, K=inputs)
        check_shape("the adapter's B", lora.b, N=outputs, r=lora.a.shape[0])
        check_device("the adapter's A", lora.a, x.device)
        check_device("the adapter's B", lora.b, x.device)


def _check_weight_size(w: Shaped) -> None:
    groups, inputs, outputs = w.shape
    if groups * inputs > MAX_ROWS or groups * outputs > MAX_ROWS:
        raise ValueError(f"G * K and G * N must be at most {MAX_ROWS}; got (G, K, N) = {tuple(w.shape)}")
