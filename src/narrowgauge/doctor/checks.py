"""Each operation beside the same thing in torch.distributed and plain torch.

Inputs are small integers, so that sums are exact in any order and most results must be equal. A new dtype,
wire or width is a new kernel to compile, so the checks share them where they can.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from narrowgauge import comm, fused, moe
from narrowgauge.core.formats import BLOCK, ceil_div, round_up
from narrowgauge.runtime.compat.distributed import all_gather_single, reduce_scatter_single

# Relative errors of a block. One rank's part missing from a sum of eight is 0.35.
_BF16, _NARROW, _FP8_LAYER = 0.01, 0.1, 0.25
_LOCAL_EXPERTS, _TOP_K = 2, 2

Results = dict[str, Tensor]


class Sizes(NamedTuple):
    rows: int  # of all ranks together
    width: int
    repeats: int


# Several rounds of the workspace, and enough calls to reuse both its buffers and replay a launch plan.
ON_GPU = Sizes(rows=32768, width=1024, repeats=4)
ON_CPU = Sizes(rows=128, width=128, repeats=1)


@dataclass
class Setting:
    """A group, this rank's random inputs, and torch.distributed's collectives."""

    group: ProcessGroup
    device: torch.device
    sizes: Sizes

    def __post_init__(self) -> None:
        self.rank, self.ranks = self.group.rank(), self.group.size()
        self.rows, self.width = round_up(ceil_div(self.sizes.rows, self.ranks), 16), self.sizes.width
        self.generator = torch.Generator(self.device).manual_seed(self.rank)

    def integers(self, *shape: int, largest: int = 3) -> Tensor:
        drawn = torch.randint(-largest, largest + 1, shape, generator=self.generator, device=self.device)
        return drawn.bfloat16()

    def chunks(self, count: int) -> Tensor:
        return self.integers(count * self.rows, self.width)

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.to(torch.float32, copy=True)
        dist.all_reduce(total, group=self.group)
        return total

    def reduce_scatter(self, x: Tensor) -> Tensor:
        own = x.new_empty((len(x) // self.ranks, *x.shape[1:]), dtype=torch.float32)
        reduce_scatter_single(own, x.float(), group=self.group)
        return own

    def all_gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty((self.ranks * len(x), *x.shape[1:]))
        all_gather_single(whole, x, group=self.group)
        return whole

    def all_to_all(
        self, x: Tensor, received: list[int] | None = None, sent: list[int] | None = None
    ) -> Tensor:
        out = x.new_empty((len(x) if received is None else sum(received), *x.shape[1:]))
        dist.all_to_all_single(out, x, received, sent, group=self.group)
        return out


class Trial(NamedTuple):
    actual: Tensor | Results
    # Called later, so that nothing of torch.distributed's holds the ranks in step between our calls.
    expect: Callable[[], Tensor | Results]
    tolerance: float = 0.0


class WrongResult(Exception):
    """Raised only after the check's last collective, so the ranks are still in step."""


def run_check(check: Callable[[Setting], Trial], on: Setting) -> None:
    trials = [check(on) for _ in range(on.sizes.repeats)]
    comm.check(on.group)
    differences = []
    for trial in trials:
        actual, expected = _named(trial.actual), _named(trial.expect())
        for name in expected:
            if difference := find_difference(actual[name], expected[name], trial.tolerance):
                differences.append(f"{name} {difference}")
    if differences:
        raise WrongResult(differences[0])


def find_difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Each block of elements is held to the tolerance, so that a few bad ones cannot hide among millions."""
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    ours, theirs = (
        functional.pad(x.flatten().float(), (0, -x.numel() % BLOCK)).view(-1, BLOCK)
        for x in (actual, expected)
    )
    errors, norms = (ours - theirs).abs().nan_to_num(torch.inf), theirs.norm(dim=1)
    (wrong,) = torch.where(~(errors.norm(dim=1) <= tolerance * norms.clamp(min=norms.mean())))
    if not len(wrong):
        return None
    worst = (wrong[0] * BLOCK + errors[wrong[0]].argmax()).cpu()
    index = tuple(map(int, torch.unravel_index(worst, actual.shape)))
    return (
        f"is wrong in {len(wrong):,} of {len(norms):,} blocks: "
        f"at {list(index)} it is {actual[index].item():g}, not {expected[index].item():g}"
    )


def _named(results: Tensor | Results) -> Results:
    return results if isinstance(results, dict) else {"the result": results}


def check_torch_distributed(on: Setting) -> None:
    """The other checks trust it."""
    total = on.all_reduce(torch.full((BLOCK,), on.rank + 1, device=on.device))
    if difference := find_difference(total, torch.full_like(total, on.ranks * (on.ranks + 1) // 2), 0):
        raise WrongResult(f"torch.distributed's own all_reduce {difference}")


def _small_all_reduce(on: Setting) -> Trial:
    x = on.integers(16, on.width)
    return Trial(comm.all_reduce(x, group=on.group), lambda: on.all_reduce(x))


def _all_reduce(on: Setting, wire: str | None = None) -> Trial:
    x = on.chunks(on.ranks)
    return Trial(comm.all_reduce(x, group=on.group, wire=wire), lambda: on.all_reduce(x), _rounding(wire))


def _reduce_scatter(on: Setting, wire: str | None = None) -> Trial:
    x = on.chunks(on.ranks)
    out = comm.reduce_scatter(x, group=on.group, wire=wire)
    return Trial(out, lambda: on.reduce_scatter(x), _rounding(wire))


def _all_gather(on: Setting, wire: str | None = None) -> Trial:
    x = on.chunks(1)
    return Trial(comm.all_gather(x, group=on.group, wire=wire), lambda: on.all_gather(x), _rounding(wire))


def _all_gather_in_place(on: Setting) -> Trial:
    x = comm.empty((on.rows, on.width), dtype=torch.bfloat16, device=on.device, group=on.group)
    x.copy_(on.chunks(1))
    return Trial(comm.all_gather(x, group=on.group), lambda: on.all_gather(x.clone()))


def _start_all_gather(on: Setting) -> Trial:
    x = on.chunks(1)
    return Trial(comm.start_all_gather(x, chunks=2, group=on.group).wait(), lambda: on.all_gather(x))


def _all_to_all(on: Setting) -> Trial:
    x = on.chunks(on.ranks)
    return Trial(comm.all_to_all(x, group=on.group), lambda: on.all_to_all(x))


def _all_to_all_v(on: Setting) -> Trial:
    x = on.chunks(on.ranks)
    splits = torch.randint(on.rows + 1, (on.ranks,), generator=on.generator, device=on.device)
    rows, counts = comm.all_to_all_v(x, splits, capacity=len(x), group=on.group)

    def expect() -> Results:
        received, sent = on.all_to_all(splits), splits.tolist()
        came = on.all_to_all(x[: sum(sent)], received.tolist(), sent)
        return {"the counts": received, "the result": functional.pad(came, (0, 0, 0, len(x) - len(came)))}

    return Trial({"the counts": counts, "the result": rows}, expect)


def _all_gather_v(on: Setting) -> Trial:
    x, counts = on.chunks(1), [on.rows // (rank + 1) for rank in range(on.ranks)]
    rows = comm.all_gather_v(x[: counts[on.rank]], capacity=sum(counts), group=on.group)[0]

    def expect() -> Tensor:
        chunks = on.all_gather(x).chunk(on.ranks)
        return torch.cat([chunk[:count] for chunk, count in zip(chunks, counts, strict=True)])

    return Trial(rows, expect)


def _ring_shift(on: Setting) -> Trial:
    x = on.chunks(1)
    return Trial(comm.ring_shift(x, group=on.group), lambda: on.all_gather(x).chunk(on.ranks)[on.rank - 1])


def _broadcast(on: Setting) -> Trial:
    x, last = on.chunks(1), on.ranks - 1

    def expect() -> Tensor:
        dist.broadcast(out := x.clone(), group=on.group, group_src=last)
        return out

    return Trial(comm.broadcast(x, src=last, group=on.group), expect)


def _all_gather_matmul(on: Setting, recipe: str = "bf16") -> Trial:
    a, b = on.chunks(1), on.integers(on.width, on.width)
    out = fused.all_gather_matmul(a, b, group=on.group, recipe=recipe)
    return Trial(out, lambda: on.all_gather(a).float() @ b.float(), _BF16 if recipe == "bf16" else _NARROW)


def _matmul_reduce(on: Setting, *, scatters: bool) -> Trial:
    a, b = on.chunks(on.ranks), on.integers(on.width, on.width)
    ours = fused.matmul_reduce_scatter if scatters else fused.matmul_all_reduce
    theirs = on.reduce_scatter if scatters else on.all_reduce
    return Trial(ours(a, b, group=on.group), lambda: theirs(a.float() @ b.float()), _rounding_of_sum(on))


def _all_reduce_bias(on: Setting) -> Trial:
    x, bias = on.chunks(on.ranks), _shared_vector(on)
    return Trial(fused.all_reduce_bias(x, bias, group=on.group), lambda: on.all_reduce(x) + bias)


def _reduce_rms_norm(on: Setting, *, scatters: bool) -> Trial:
    x, weight = on.chunks(on.ranks), _shared_vector(on)
    ours = fused.reduce_scatter_rms_norm if scatters else fused.all_reduce_rms_norm
    normed, summed = ours(x, weight, group=on.group)

    def expect() -> Results:
        total = on.reduce_scatter(x) if scatters else on.all_reduce(x)
        return {"the sum": total, "the norm": functional.rms_norm(total, (on.width,), weight.float(), 1e-5)}

    return Trial({"the sum": summed, "the norm": normed}, expect, _BF16)


def _expert_layer(on: Setting) -> Trial:
    # With fewer tokens, a row of a weight's gradient may be one badly rounded term.
    tokens, width, experts = max(on.rows // 4, 64), on.width, on.ranks * _LOCAL_EXPERTS
    scores = torch.rand((tokens, experts), generator=on.generator, device=on.device)
    weights, ids = scores.topk(_TOP_K)
    inputs = {
        "x": on.integers(tokens, width) / 2,
        "expert_weights": weights,
        "gate_up": on.integers(_LOCAL_EXPERTS, 2 * width, width) / (2 * width**0.5),
        "down": on.integers(_LOCAL_EXPERTS, width, width) / (2 * width**0.5),
    }
    grad = on.integers(tokens, width)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    out = moe.experts(expert_ids=ids, **leaves, recipe="fp8", group=on.group)
    actual = _with_gradients(out, grad, leaves)

    def expect() -> Results:
        """Every rank takes all the tokens through its own experts, and the ranks add up."""
        whole = inputs | {name: on.all_gather(inputs[name]) for name in ("x", "expert_weights")}
        leaves = {name: tensor.detach().float().requires_grad_() for name, tensor in whole.items()}
        part = _dense_experts(on.all_gather(ids) - on.rank * _LOCAL_EXPERTS, **leaves)
        parts = _with_gradients(part, on.all_gather(grad).float(), leaves)
        of_tokens = ("the output", "the gradient of x", "the gradient of expert_weights")
        return parts | {name: on.reduce_scatter(parts[name]) for name in of_tokens}

    return Trial(actual, expect, _FP8_LAYER)


def _dense_experts(ids: Tensor, x: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, dim=1)
        weight = (expert_weights * (ids == expert)).sum(1, keepdim=True)
        out = out + weight * (functional.silu(gate) * up @ down[expert].T)
    return out


def _with_gradients(out: Tensor, grad: Tensor, leaves: Results) -> Results:
    gradients = torch.autograd.grad(out, [*leaves.values()], grad)
    names = (f"the gradient of {name}" for name in leaves)
    return {"the output": out.detach(), **dict(zip(names, gradients, strict=True))}


def _shared_vector(on: Setting) -> Tensor:
    return (torch.arange(on.width, device=on.device) % 3 + 1).bfloat16()


def _rounding(wire: str | None) -> float:
    return 0.0 if wire is None else _NARROW


def _rounding_of_sum(on: Setting) -> float:
    """NCCL and gloo round to bfloat16 after each rank that they add."""
    return _BF16 * on.ranks**0.5


CHECKS: dict[str, Callable[[Setting], Trial]] = {
    "all_reduce, small": _small_all_reduce,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_gather of a comm.empty tensor": _all_gather_in_place,
    "start_all_gather": _start_all_gather,
    "all_to_all": _all_to_all,
    "all_to_all_v": _all_to_all_v,
    "all_gather_v": _all_gather_v,
    "ring_shift": _ring_shift,
    "broadcast": _broadcast,
    "all_reduce, fp8 wire": functools.partial(_all_reduce, wire="fp8"),
    "reduce_scatter, mxfp8 wire": functools.partial(_reduce_scatter, wire="mxfp8"),
    "all_gather, int8 wire": functools.partial(_all_gather, wire="int8"),
    "all_gather_matmul": _all_gather_matmul,
    "all_gather_matmul, fp8": functools.partial(_all_gather_matmul, recipe="fp8"),
    "matmul_reduce_scatter": functools.partial(_matmul_reduce, scatters=True),
    "matmul_all_reduce": functools.partial(_matmul_reduce, scatters=False),
    "all_reduce_bias": _all_reduce_bias,
    "all_reduce_rms_norm": functools.partial(_reduce_rms_norm, scatters=False),
    "reduce_scatter_rms_norm": functools.partial(_reduce_rms_norm, scatters=True),
    "moe.experts, forward and backward": _expert_layer,
}
