"""gate_up's fprop on Hopper with the activation, the routing weight and the cast as its epilogue.

A tile is 128 columns of the gate and the same of up, so it makes one whole K-block of the activation. The
results have the bits of the GEMM followed by `activate`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.tools.ragged_tma import to_ragged_indices

from narrowgauge.core import elements
from narrowgauge.core.backend import multiprocessors
from narrowgauge.core.formats import BLOCK
from narrowgauge.core.groups import MAX_ROWS
from narrowgauge.core.operand import Operand
from narrowgauge.gemm import tiles
from narrowgauge.gemm.hopper import fp8
from narrowgauge.gemm.hopper.descriptors import narrow, ragged, tiled
from narrowgauge.gemm.hopper.epilogue import load_scales, make_staging, store_acc, to_bf16
from narrowgauge.gemm.hopper.pipeline import CONSUMER_REGISTERS, LAUNCH_REGISTERS, PRODUCER_REGISTERS
from narrowgauge.gemm.problem import Gemm
from narrowgauge.gemm.schedule import Problem, TileCoord
from narrowgauge.moe.activations import Activation
from narrowgauge.moe.kernels.activation import constants, gated
from narrowgauge.quant.blockwise.hopper import row_amax
from narrowgauge.quant.blockwise.rules import apply_factor, choose_scale
from narrowgauge.runtime.compat import gluon as compat
from narrowgauge.runtime.launch import Launch, launch
from narrowgauge.runtime.plans import minimum

_MMA, _NO = fp8.MMA, gl.constexpr(False)


@gluon.jit
def _widen(x: gl.tensor) -> gl.tensor:
    asm: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return gl.inline_asm_elementwise(asm, "=&r,=r,r", [x], gl.float32, True, 2)


@gluon.jit
def _finish(
    args: gl.tuple,
    gate: gl.tensor,
    up: gl.tensor,
    preact: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    problem: Problem,
    coord: TileCoord,
    WARPGROUP: gl.constexpr,
) -> None:
    """The gate is in bfloat16, and stored."""
    act, act_scales, row_weights = args[0]
    HOW: gl.constexpr = args[1]
    RULE: gl.constexpr = HOW[0]
    group, first, end, column = coord
    weight = load_scales(row_weights, None, problem, coord, WARPGROUP, _MMA)[0]
    up, up_coord = to_bf16(up), TileCoord(group, first, end, column + problem.columns // 2)
    store_acc(up, preact, staging, problem, up_coord, None, WARPGROUP, 0, False)
    f, u, _, _ = gated(_widen(gate), _widen(up), HOW[1], HOW[2], HOW[3], HOW[4])
    values = f * u * weight[:, None]

    values = elements.inf_to_nan(values) if RULE == "mxfp8" else values
    scale, factor = choose_scale(row_amax(values, RULE), RULE)
    codes = elements.encode(apply_factor(values, factor[:, None], RULE), "e4m3", True)
    start, row = (
        column // 128 * problem.rows + first,
        WARPGROUP * 64 + gl.arange(0, 64, gl.SliceLayout(1, _MMA)),
    )
    gl.store(act_scales + start + row, scale, row < end - first)
    buffer = compat.reinterpret(staging, act.dtype, [2, 1, 1, 64, 128], act.layout).index(0)
    tma.store_wait(0)
    buffer.reshape([64, 128]).store(codes.to(act.dtype, bitcast=True))
    fence_async_shared()
    i, j, k = to_ragged_indices(start, end - first, WARPGROUP * 64)
    compat.tma_store(act, [i, j, k, 0], buffer)


@gluon.jit(do_not_specialize=["row_weights", "counter", "groups", "rows", "width"])
def hopper_gated_gemm(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    preact: tma.tensor_descriptor,
    act: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    act_scales: gl.tensor,
    row_weights: gl.tensor,
    bias: gl.tensor,
    low_left: tma.tensor_descriptor,
    low_right: tma.tensor_descriptor,
    counter: gl.tensor,
    table: gl.tensor,
    groups: gl.tensor,
    rows: gl.tensor,
    width: gl.tensor,
    STAGES: gl.constexpr,
    GROUP_M: gl.constexpr,
    RULE: gl.constexpr,
    FUNCTION: gl.constexpr,
    LIMIT: gl.constexpr,
    ALPHA: gl.constexpr,
    UP_OFFSET: gl.constexpr,
) -> None:
    FINISH: gl.constexpr = _finish
    pipeline, staging = fp8.make_pipeline(a, b, STAGES), make_staging(preact)
    work = (pipeline, Problem(table, groups, rows, width))
    HOW: gl.constexpr = (RULE, FUNCTION, LIMIT, ALPHA, UP_OFFSET)
    args = (act, act_scales, row_weights)
    low, top, bottom = None if low_left is None else (low_left, low_right), staging.index(0), staging.index(1)
    gl.warp_specialize(
        [
            (
                fp8.consumer,
                (preact, top, bias, work, _NO, gl.constexpr(0), None, None, low, FINISH, (args, HOW)),
            ),
            (
                fp8.consumer,
                (preact, bottom, bias, work, _NO, gl.constexpr(1), None, None, low, FINISH, (args, HOW)),
            ),
            (fp8.producer, (a, b, a_scale, b_scale, work, None, None, GROUP_M, _NO, low, counter)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def decline(problem: Gemm, activation: Activation) -> str | None:
    """Why the activation must be a pass of its own."""
    a, b, _, preact, _ = problem
    if not activation.gated or activation.interleaved:
        return "it is not of a gate and then an up"
    if preact.shape[1] % (2 * BLOCK) or b.data.stride(1) != preact.shape[1] * b.data.stride(2):
        return "the gate and up are not evenly spaced whole blocks"
    if not (a.data.numel() and b.data.numel()) or preact.numel() > MAX_ROWS * 2 * BLOCK:
        return "TMA cannot describe its size"
    return None


def run(problem: Gemm, row_weights: Tensor, activation: Activation, act: Operand, rule: str) -> None:
    a, b, blocks, preact, epilogue = problem
    (rows, _), width, low_rank = preact.shape, preact.shape[1] // 2, epilogue.low_rank

    def in_halves(stack: Tensor) -> Tensor:
        """Each expert's gate and up, as two matrices."""
        *outer, _, _, inner = stack.shape
        strides = (*stack.stride()[:-3], width * stack.stride(-2), *stack.stride()[-2:])
        return stack.as_strided((*outer, 2 * blocks.groups, width, inner), strides)

    low: tuple[object, object] = (None, None)
    if low_rank is not None:
        low = (narrow(low_rank.left, BLOCK), narrow(in_halves(low_rank.right), BLOCK, 2))
    arguments = (
        *(tiled(a.data, BLOCK, BLOCK), tiled(in_halves(b.data), BLOCK, BLOCK, 2)),
        *(ragged(preact, 2 * width, 2 * width, 64, BLOCK), ragged(act.data, BLOCK, BLOCK, 64, BLOCK)),
        *(a.scale.contiguous(), b.scale.contiguous(), act.scale, row_weights),
        *(None if epilogue.bias is None else epilogue.bias.contiguous(), *low),
        *(blocks.counter, blocks.table, blocks.groups, rows, width),
    )
    options = (*tiles.hopper_tiles(preact.element_size()), rule, *constants(activation, [preact])[1:])
    programs = minimum(blocks.capacity * (width // BLOCK), multiprocessors(preact.device))
    launch(preact.device, Launch(hopper_gated_gemm, programs, arguments, options, registers=LAUNCH_REGISTERS))
