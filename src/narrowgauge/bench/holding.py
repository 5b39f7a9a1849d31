"""Timing a call while another stream holds some SMs, as NCCL's kernels do."""

import torch
import triton
import triton.language as tl

from narrowgauge.bench.timing import Call
from narrowgauge.core.errors import UserError

_CALLS = 5


@triton.jit(do_not_specialize=["nanoseconds"])
def hold(nanoseconds: tl.int64) -> None:
    start = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - start < nanoseconds:
        pass


def time_call(call: Call, sms: int, usual_milliseconds: float) -> float:
    """Mean milliseconds. The holder has a deadline rather than a flag, so that it cannot hang."""
    start, end, released = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    for allowance in (3, 12, 100):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            hold[(sms,)](int(1e6 * usual_milliseconds * (_CALLS + 1) * allowance), num_warps=16)
            released.record()
        call()
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        torch.cuda.synchronize()
        if end.elapsed_time(released) > 0:
            return start.elapsed_time(end) / _CALLS
    raise UserError(f"with {sms} SMs held, a step waited for their release; choose fewer with --hold")
