"""What problems 82, 83 and 84 share: the filter, the exchange of rows, and the inputs."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.contract import Draw, Rules
from narrowgauge.suite.problems._joins import exchange, joined

TOP_K, TOP_P = 10, 0.95
# A GPU's fast exponential is a few float32 roundings less exact than PyTorch's.
RULES = Rules(tolerances={0: 1e-5})


def filtered(rows: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Whole rows, in at least float32, with -inf for each logit that is dropped."""
    wide = torch.promote_types(rows.dtype, torch.float32)
    if top_k:
        least = rows.topk(min(top_k, rows.shape[1])).values[:, -1:]
        rows = rows.masked_fill(rows < least, -math.inf)
    if top_p < 1:
        ascending = rows.sort().values
        dropped = (ascending.softmax(1, dtype=wide).cumsum(1)[:, :-1] <= 1 - top_p).sum(1, keepdim=True)
        rows = rows.masked_fill(rows < ascending.gather(1, dropped), -math.inf)
    return rows.to(wide)


def own_tokens(x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    ranks = dist.get_world_size(group)
    if len(x) % ranks:
        raise ValueError(f"the {ranks} ranks must divide the tokens that are exchanged at once; got {len(x)}")
    return x.chunk(ranks)[dist.get_rank(group)]


def to_whole_rows(slices: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """(T, V / W) to (T / W, V)."""
    received = exchange(slices.contiguous(), group)
    return received.unflatten(0, (dist.get_world_size(group), -1)).transpose(0, 1).flatten(1)


def to_slices(rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """(T / W, V) to (T, V / W)."""
    sent = rows.unflatten(1, (dist.get_world_size(group), -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return exchange(sent, group)


def log_probs(
    slices: Tensor, target: Tensor, group: dist.ProcessGroup | None, top_k: int | None, top_p: float
) -> Tensor:
    """(T, V / W) and (T,) to (T,)."""
    own_target = own_tokens(target, group)
    rows = filtered(to_whole_rows(slices, group), top_k, top_p)
    return joined(rows.log_softmax(1).gather(1, own_target[:, None]).flatten(), 0, group)


def draw_chunk_size(draw: Draw) -> int:
    return draw.ranks * draw.pick(tiny=1, realistic=math.ceil(48 / draw.ranks))


def draw_logits_and_target(draw: Draw) -> tuple[Tensor, Tensor]:
    """Each row is a head of 13 logits, laid out so that no rounding can move a cut-off, over a lower tail."""
    length, vocabulary = draw.pick(tiny=(24, 2520), realistic=(1056, 128256))
    length, width = math.ceil(length / draw.ranks) * draw.ranks, vocabulary // draw.ranks
    tokens, vocabulary = 2 * length, width * draw.ranks
    head, kept = _draw_head(draw, tokens)

    # Evenly spaced columns are distinct. Some heads crowd into one slice, and others spread over all.
    step = ((vocabulary // head.shape[1]) ** _uniform(draw, tokens, 1)).long()
    slots = torch.arange(head.shape[1], device=draw.device)
    columns = (draw.integers(vocabulary, tokens, 1, shared=True) + step * slots) % vocabulary

    tail = draw.normal(tokens, width, dtype=torch.float32).sub_(3).abs_().neg_().add_(head[:, -1:])
    # One more column takes the parts of the head that other ranks hold.
    logits = torch.nn.functional.pad(tail.bfloat16(), (0, 1))
    own = columns - draw.rank * width
    logits.scatter_(1, own.where((own >= 0) & (own < width), width), head.bfloat16())

    # Of every eight targets, one is the best logit that is dropped, and one is the least that is kept.
    slot = draw.integers(2**30, tokens, 1, shared=True) % kept
    slot[3::8], slot[7::8] = kept[3::8], kept[7::8] - 1
    return logits[:, :width].contiguous().view(2, length, width), columns.gather(1, slot).view(2, length)


def _draw_head(draw: Draw, tokens: int) -> tuple[Tensor, Tensor]:
    """Logits in descending order, and how many of them both filters keep.

    Top-k leaves 10 to 12, since up to two tie with the tenth. The rest are lower by 1/8, which bfloat16
    resolves. Of those that it leaves, top-p drops either none or a probability of 0.035, and each that it
    keeps has at least 0.07. So no cumulative sum is near 1 - TOP_P.
    """
    slots = torch.arange(TOP_K + 3, device=draw.device)
    left = TOP_K + draw.integers(3, tokens, 1, shared=True)
    kept = 2 + draw.integers(TOP_K + 2, tokens, 1, shared=True)
    kept = kept.where(kept < TOP_K, left)
    weights = (_uniform(draw, tokens, TOP_K) ** 3 + 0.05).sort(descending=True).values
    weights = weights[:, slots.clamp(max=TOP_K - 1)] * (slots < left)

    def shares(chosen: Tensor) -> Tensor:
        return weights / (weights * chosen).sum(1, keepdim=True)

    spare = 1 - 0.035 * (kept < left) - 0.07 * kept
    probability = torch.where(
        slots < kept, 0.07 + spare * shares(slots < kept), 0.035 * shares(slots >= kept)
    )
    head = probability.log() + 6 * _uniform(draw, tokens, 1)
    return head.where(slots < left, head[:, TOP_K - 1 : TOP_K] - 1 / 8), kept


def _uniform(draw: Draw, *shape: int) -> Tensor:
    return torch.rand(shape, generator=draw.generator(shared=True), device=draw.device)
