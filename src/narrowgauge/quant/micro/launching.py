"""What the portable and the Gluon cast share: their arguments, and the work of their first program."""

import triton
import triton.language as tl

from narrowgauge.core import elements
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.launch import TRITON_DTYPES, Launch, launch
from narrowgauge.quant.micro import strips
from narrowgauge.quant.micro.cast import Job
from narrowgauge.quant.micro.rules import Method, TensorScales, tensor_scales
from narrowgauge.quant.micro.strips import Grid, Strip, write_padded_ends
from narrowgauge.quant.stacks import stacking

UNSPECIALIZED = [*strips.UNSPECIALIZED, "given", "given_stride"]


def launch_cast(kernel: triton.KernelInterface, job: Job, warps: int, registers: int | None = None) -> None:
    x, rows, columns, target = job.x, job.rows, job.columns, job.target
    spec = FORMATS[target.format]
    column_blocks = 0 if columns is None else columns.line_blocks
    programs, grid = strips.plan(x, job.offs, max(x.shape[-2], column_blocks * spec.length))
    arguments = (
        *(x, stacking(x)[1], *x.stride()[-2:]),
        *((None, None) if rows is None else rows[:2]),
        *((None, None) if columns is None else columns[:2]),
        *((None, 0) if job.given is None else (job.given, job.given.stride(0))),
        *(target.decode_scale, job.padded_ends, *grid, column_blocks),
    )
    native, via = elements.writes_fp8(x.device), TRITON_DTYPES[job.via]
    constants = (
        Method(spec.element.name, spec.length, job.rule, job.given_as, native, target.swizzled, via),
    )
    launch(x.device, Launch(kernel, programs, arguments, constants, warps, registers=registers))


@triton.jit
def prepare(
    given: tl.tensor,
    given_stride: tl.tensor,
    decode_scale: tl.tensor,
    padded_ends: tl.tensor,
    grid: Grid,
    strip: Strip,
    lane: tl.tensor,
    METHOD: tl.constexpr,
) -> TensorScales:
    """The strip's tensor-wide scales. The first program also writes the results that each group has."""
    if tl.program_id(0) == 0:
        if padded_ends is not None:
            write_padded_ends(padded_ends, grid, lane, METHOD.length)
        if given is not None:
            for chunk in range(0, grid.groups, lane.shape[0]):
                group = chunk + lane
                values = tl.load(given + group.to(tl.int64) * given_stride, group < grid.groups, other=1)
                tl.store(decode_scale + group, tensor_scales(values, METHOD).decode, group < grid.groups)
    if given is None:
        scales = TensorScales(1.0, 1.0)
    else:
        own = tl.load(given + strip.group.to(tl.int64) * given_stride, strip.group < grid.groups, other=1)
        scales = tensor_scales(own, METHOD)
    return scales
