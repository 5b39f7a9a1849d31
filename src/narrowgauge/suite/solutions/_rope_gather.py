"""An all-gather along the sequence, whose heads are rotated on their way to the slots."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.calls import OWN_KERNEL
from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Pieces
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import next_power_of_two
from narrowgauge.fused import staging


@triton.jit
def _rotate(operands: tl.tuple, tile: tl.tensor, METHOD: tl.constexpr) -> tl.tensor:
    """A line is one head of one token."""
    x, cos, sin, lines, heads, depth = operands
    line = tl.cast(tile, tl.int64) * METHOD.height + tl.arange(0, METHOD.height)[:, None]
    column = tl.arange(0, METHOD.width)[None, :]
    inside, angle = (line < lines) & (column < depth), line // heads * depth + column
    own = tl.load(x + line * depth + column, inside).to(tl.float32)
    other = tl.load(x + line * depth + (column + depth // 2) % depth, inside).to(tl.float32)
    other = tl.where(column < depth // 2, -other, other)
    return own * tl.load(cos + angle, inside) + other * tl.load(sin + angle, inside)


@triton.jit(do_not_specialize=["lines", "heads", "tag", "tile_count", "round_length"])
def portable_rope_gather(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    lines: tl.int64,
    heads: tl.tensor,
    run: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    METHOD: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`run` is the elements of one sequence's shard."""
    operands, target = (x, cos, sin, lines, heads, DEPTH), Pieces(out, run, lines * DEPTH, 0, (run,), DEPTH)
    channel, plan = channels.begin(state, tag), Rounds(tile_count, round_length)
    channel = staging.make_and_gather(channel, operands, _rotate, plan, target, METHOD)
    rounds.close(channel, out, lines * DEPTH * METHOD.ranks)


def rotate_and_gather(transport: Symmetric, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (batch, length, heads, depth), ranks = x.shape, transport.workspace.ranks
    out, lines = x.new_empty(batch, ranks * length, heads, depth), batch * length * heads
    method = staging.choose_method(ranks, x.itemsize, depth % 16 == 0, next_power_of_two(depth))
    cos, sin = (table.expand(batch, length, depth).contiguous() for table in (cos, sin))
    arguments = (x.contiguous(), cos, sin, out, lines, heads, length * heads * depth)
    tag = transport.make_tag(OWN_KERNEL, x.dtype, "rope", x.shape)
    staging.launch(transport, portable_rope_gather, arguments, tag, lines, method, depth)
    return out
