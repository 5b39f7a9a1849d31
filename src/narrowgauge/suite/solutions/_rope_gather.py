"""An all-gather along the sequence, whose heads are rotated as they are staged."""

import triton
import triton.language as tl
from torch import Tensor

from narrowgauge.comm.calls import OWN_KERNEL
from narrowgauge.comm.kernels import channels, rounds
from narrowgauge.comm.kernels.rounds import Rounds
from narrowgauge.comm.kernels.tiles import Chunks
from narrowgauge.comm.symmetric.transport import Symmetric
from narrowgauge.core.formats import next_power_of_two
from narrowgauge.fused import staging


@triton.jit
def _rotate(operands: tl.tuple, tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A tile row is one head of one token."""
    x, cos, sin, rows, heads, head_dim = operands
    row = tl.cast(tile, tl.int64) * CONFIG.block_rows + tl.arange(0, CONFIG.block_rows)[:, None]
    column = tl.arange(0, CONFIG.block_cols)[None, :]
    mask, angle = (row < rows) & (column < head_dim), row // heads * head_dim + column
    own = tl.load(x + row * head_dim + column, mask).to(tl.float32)
    other = tl.load(x + row * head_dim + (column + head_dim // 2) % head_dim, mask).to(tl.float32)
    other = tl.where(column < head_dim // 2, -other, other)
    return own * tl.load(cos + angle, mask) + other * tl.load(sin + angle, mask)


@triton.jit(do_not_specialize=["rows", "heads", "tag", "tile_count", "round_length"])
def portable_rope_gather(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    heads: tl.tensor,
    run: tl.tensor,
    state: tl.tensor,
    tag: tl.int64,
    tile_count: tl.tensor,
    round_length: tl.tensor,
    CONFIG: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """`run` is the elements of one sequence's shard."""
    operands = (x, cos, sin, rows, heads, HEAD_DIM)
    target = Chunks(out, run, rows * HEAD_DIM, 0, (run,), HEAD_DIM)
    channel, schedule = channels.begin(state, tag), Rounds(tile_count, round_length)
    channel = staging.compute_and_gather(channel, operands, _rotate, schedule, target, CONFIG)
    rounds.close(channel, out, rows * HEAD_DIM * CONFIG.ranks)


def rotate_and_gather(transport: Symmetric, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (batch, length, heads, head_dim), ranks = x.shape, transport.workspace.ranks
    out, rows = x.new_empty(batch, ranks * length, heads, head_dim), batch * length * heads
    config = staging.choose_config(ranks, x.itemsize, head_dim % 16 == 0, next_power_of_two(head_dim))
    cos, sin = (table.expand(batch, length, head_dim).contiguous() for table in (cos, sin))
    arguments = (x.contiguous(), cos, sin, out, rows, heads, length * heads * head_dim)
    tag = transport.make_tag(OWN_KERNEL, x.dtype, "rope", x.shape)
    staging.launch(transport, portable_rope_gather, arguments, tag, rows, config, head_dim)
    return out
