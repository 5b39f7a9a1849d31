"""An all-gather of parameters, with only FP8 codes and their scales on the link.

Each of W ranks holds x = `flat_param_shard`, (P,).
A rank drops the first entry of its `amax_history`, (L,), and appends `max|x|`. Its scale is
`s = max(max(new history), 1e-12) / 448`, in float32; ranks do not share a scale. Its codes are `q = x / s`,
computed in float32 and rounded to the nearest float8_e4m3fn, ties to even.

Every rank returns all ranks' `q * s`, computed in float32 and joined in rank order, (W * P,), and its own new
history. A rank's own shard is quantized like the others. All tensors are bfloat16. On average, a rank may
send each other rank 1.3 times the bytes of its codes and scale.
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._delayed_scaling import cast, draw_tensor_and_history, pack, unpack
from narrowgauge.suite.problems._joins import joined


def reference(flat_param_shard: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale, history = cast(flat_param_shard, amax_history)
    received = joined(pack(codes[None], scale), 0)
    return unpack(received).flatten().to(flat_param_shard.dtype), history


def _formula(flat_param_shard: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale, history = cast(flat_param_shard, amax_history)
    return joined(codes.double() * scale, 0), history


RULES = Rules(truth=_formula, wire_bytes=lambda ranks, x, _: int(1.3 * (ranks - 1) * (len(x) + 4)))


def inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    return draw_tensor_and_history(draw, draw.pick(tiny=10100, realistic=2**23))
