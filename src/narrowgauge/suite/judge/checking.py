"""The calls that a solution must get right, on one rank."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from narrowgauge import comm
from narrowgauge.core.environment import device_name
from narrowgauge.core.formats import ceil_div
from narrowgauge.runtime.compat import eager
from narrowgauge.suite import grids
from narrowgauge.suite.catalog import Problem
from narrowgauge.suite.contract import Draw
from narrowgauge.suite.judge import comparing, host_reads, lingering, trees
from narrowgauge.suite.judge.messages import STRICTER, Failure, Fault, Findings, Status, Task
from narrowgauge.suite.judge.seat import Seat
from narrowgauge.suite.judge.usage import Usage, find_unmatched, has_peer_memory, watching_usage

Arguments = tuple[Any, ...]

_ONLY_STRICTER = "Only this rule failed so far. ParallelKernelBench lacks it, and --lenient waives it."
_DELAY_SECONDS = 0.1
# About 10 ms.
_STALL_CYCLES = 20_000_000


class Invocation(NamedTuple):
    name: str
    arguments: Arguments
    values: Arguments  # what the arguments held; the solution never sees these tensors
    result: Any
    copy: Any  # of the result, made at once and on the calling stream
    left: dict[int, Any]  # likewise, of the arguments that hold results
    usage: Usage | None = None


class Trial:
    def __init__(self, seat: Seat, task: Task, problem: Problem, solution: Callable[..., Any]) -> None:
        self.seat, self.task, self.problem, self.solution = seat, task, problem, solution
        self.findings = Findings(device=device_name(seat.device))
        self._draws = itertools.count()
        self._layout: list[Any] | None = None

    def draw(self) -> Arguments:
        seat = self.seat
        seat.begin("the problem's inputs", Status.BAD_PROBLEM)
        seed = self.task.seed * 1000 + next(self._draws)
        # Modules draw their first weights from torch's own generator.
        torch.manual_seed(hash((seed, seat.rank)) % 2**63)
        draw = Draw(seat.rank, seat.ranks, self.task.size, seat.device, seed, aligned=self.task.is_lenient)
        values = self.problem.inputs(draw)
        if not isinstance(values, tuple | list):
            raise Failure(Status.BAD_PROBLEM, f"`inputs` must return a tuple; got {type(values).__name__}")
        if not all(index in range(len(values)) for index in self.problem.rules.in_place):
            message = f"`in_place` must count among {len(values)} arguments, from 0"
            raise Failure(Status.BAD_PROBLEM, f"{message}; got {self.problem.rules.in_place}")
        shapes = trees.layout(values)
        if self._layout not in (None, shapes) and not self.problem.rules.varies:
            raise Failure(
                Status.BAD_PROBLEM, "of the problem's inputs, only tensors' values may depend on the seed"
            )
        self._layout = shapes
        # The supervisor's deadline is to come first, as it tells more.
        for group in (None, *grids.groups()):
            comm.configure(group, timeout=min(self.task.timeout + 60, 1e6))
        return tuple(values)

    def check(self, when: str = "") -> None:
        """Each call has values of its own. Afterwards all ranks know the same fault, if any."""
        seat, values = self.seat, self.draw()
        arguments = trees.clone(values)
        seat.meet()
        first = self._call(f"call 1{when}", arguments, values)
        if not self.judge([first]):
            return
        last = seat.ranks - 1
        late = [f", rank {rank} late" if last else "" for rank in (last, 0)]
        values, other_values = self.draw(), self.draw()
        other_arguments = trees.fit(trees.clone(values), other_values)
        # Peers need a further call to run into while the last rank lingers in the third.
        further = [self.draw()] if any(seat.meet(has_peer_memory())) and last else []
        # With no meeting between them, a quick rank can run into the next call while a slow one is in this.
        # The rank that lingers is the one that is late for the next call, so that its peers are not.
        names = (
            f"call 2{when} (new values, same addresses{late[0]})",
            f"call 3{when} (new addresses{late[1]})",
        )
        calls = [
            self._call(names[0], trees.fit(arguments, values), values, late=last, lingers=0),
            self._call(names[1], other_arguments, other_values, late=0, lingers=last, is_watched=True),
            *(self._call(f"call 4{when}", trees.clone(each), each) for each in further),
        ]
        self.judge(calls, held=first)

    def judge(self, calls: list[Invocation], held: Invocation | None = None) -> bool:
        """`held` is an earlier call, whose result these must have left alone."""
        self.seat.synchronize()
        for group in (None, *grids.groups()):
            comm.check(group)
        usages = list(zip(*self.seat.meet([call.usage for call in calls]), strict=True))
        for call, by_rank in zip(calls, usages, strict=True):
            # The reference would wait for it. A failure also retires these ranks, whose group is out of step.
            if call.usage is not None and (words := find_unmatched(by_rank)):
                raise Failure(Status.UNMATCHED_COLLECTIVE, f"in {call.name}, {words}")
        faults: list[Fault] = []
        for call, by_rank in zip(calls, usages, strict=True):
            # Only now, or the answer could lie in memory that the solution is given as uninitialized.
            expected = self._expect(call.values)
            self.seat.begin(f"the comparison of {call.name}", Status.BAD_PROBLEM)
            faults += self._find_faults(call, expected)
            # The first call may spend bytes on setting up.
            faults += self._count_traffic(call, by_rank, is_limited=held is not None)
            del expected
        for call in filter(None, (held, *calls)):
            faults += self._find_overwritten(call)
        found = [fault for theirs in self.seat.meet(faults) for fault in theirs]
        self._decide(sorted(found, key=lambda fault: list(Status).index(fault.status)))
        return self.findings.fault is None

    def keep(self, name: str, arguments: Arguments, values: Arguments, result: Any) -> Invocation:
        left = {index: trees.clone(arguments[index]) for index in self.problem.rules.in_place}
        return Invocation(name, arguments, values, result, trees.clone(result), left)

    def _decide(self, faults: list[Fault]) -> None:
        findings, others = self.findings, [fault for fault in faults if fault.status not in STRICTER]
        if self.task.is_lenient:
            for fault in faults:
                if fault.status in STRICTER and all(each.status != fault.status for each in findings.waived):
                    findings.waived.append(fault)
            faults = others
        elif faults and not others:
            faults = [faults[0]._replace(detail=_ONLY_STRICTER)]
        findings.fault = faults[0] if faults else None

    def _call(
        self,
        name: str,
        arguments: Arguments,
        values: Arguments,
        late: int | None = None,
        lingers: int | None = None,
        is_watched: bool = False,
    ) -> Invocation:
        seat = self.seat
        seat.begin(name)
        if seat.rank == late and seat.ranks > 1:
            time.sleep(_DELAY_SECONDS)
        with watching_usage() as usage:
            if seat.device.type == "cuda":
                # The host gets ahead, so work on a stream that does not wait for this one sees old values.
                eager.sleep(_STALL_CYCLES)
            trees.refill(arguments, values)
            with contextlib.ExitStack() as stack:
                if seat.rank == lingers and seat.ranks > 1:
                    stack.enter_context(lingering.after_waits(seat.device))
                if is_watched and self.problem.rules.stays_on_device:
                    stack.enter_context(host_reads.watching(seat.device, usage))
                result = self.solution(*arguments)
            for path, x in trees.tensors(result).items():
                if not trees.is_plain(x):
                    kind = "nested" if x.is_nested else "quantized" if x.is_quantized else type(x).__name__
                    message = f"in {name}, the result{path} must be a plain tensor; got a {kind} one"
                    raise Failure(Status.WRONG_RESULT, message)
            return self.keep(name, arguments, values, result)._replace(usage=usage)

    def _expect(self, values: Arguments) -> comparing.Expected:
        self.seat.begin("the problem's reference", Status.BAD_PROBLEM)
        problem, rules = self.problem, self.problem.rules
        with undisturbed():
            plain, wide = trees.clone(values), trees.clone(values, widen=rules.truth is None)
            reference, truth = problem.reference(*plain), (rules.truth or problem.reference)(*wide)
            left = {index: (plain[index], wide[index]) for index in rules.in_place}
            return comparing.Expected(reference, truth, rules.before(*values) if rules.before else {}, left)

    def _fault(self, status: Status, call: Invocation, message: str) -> Fault:
        return Fault(status, f"rank {self.seat.rank}, {call.name}: {message}", self.seat.rank)

    def _find_faults(self, call: Invocation, expected: comparing.Expected) -> Iterator[Fault]:
        rules = self.problem.rules
        for index, (argument, values) in enumerate(zip(call.arguments, call.values, strict=True)):
            if index not in rules.in_place and (path := trees.first_change(argument, values)) is not None:
                yield self._fault(Status.MUTATED_INPUT, call, f"argument {index}{path} was changed")
        for index, output in enumerate(comparing.outputs(call.result, expected.reference)):
            for name, x in trees.tensors(output, f"output {index}").items():
                if index not in rules.passed_through and _is_among(x, call.arguments):
                    yield self._fault(Status.ALIASED_OUTPUT, call, f"{name} shares memory with an argument")
        try:
            share = comparing.compare(call.copy, expected, rules, call.left)
            self.findings.error = max(self.findings.error, share)
        except comparing.Mismatch as mismatch:
            yield self._fault(Status.WRONG_RESULT, call, str(mismatch))
        if call.usage is not None and call.usage.host_reads:
            message = f"nothing may reach the host, but {call.usage.host_reads[0]} brings a value there"
            yield self._fault(Status.REACHED_HOST, call, message)

    def _find_overwritten(self, call: Invocation) -> Iterator[Fault]:
        copies = trees.tensors(call.copy)
        for path, x in trees.tensors(call.result).items():
            if x.is_meta or _is_among(x, call.arguments):
                continue
            if path not in copies or not trees.same_bits(x, copies[path]):
                cause = "it lies in a buffer that a later call uses, or another stream was still writing it"
                yield self._fault(
                    Status.ALIASED_OUTPUT, call, f"the result{path} changed afterwards; {cause}"
                )

    def _count_traffic(self, call: Invocation, by_rank: Sequence[Usage], is_limited: bool) -> Iterator[Fault]:
        findings, usage, limit = self.findings, call.usage, self.problem.rules.wire_bytes
        if usage is None:
            return
        findings.library_collectives = sorted({*findings.library_collectives, *usage.collectives})
        findings.kernels = sorted({*findings.kernels, *usage.kernels})
        if not is_limited:
            return
        ranks = self.seat.ranks
        findings.wire_limit = limit(ranks, *call.values) if limit and ranks > 1 else None
        if counts := [each.sent for each in by_rank if each.sent is not None]:
            # The mean, since a root may do the sending for all.
            sent = ceil_div(sum(counts), ranks)
            findings.wire_bytes = max(findings.wire_bytes or 0, sent)
            is_partial = any(each.is_partial for each in by_rank)
            findings.wire = "partly unobserved" if is_partial else "observed"
            if findings.wire_limit is not None and sent > findings.wire_limit:
                message = f"ranks sent {sent} bytes each on average, where {findings.wire_limit} are allowed"
                yield self._fault(Status.TOO_MANY_BYTES, call, message)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Solutions often turn TF32 on for the process, which would make the reference worse, and faster."""
    matmul = torch.backends.cuda.matmul
    is_changed = matmul.fp32_precision == "tf32"
    if is_changed:
        matmul.allow_tf32 = False
    try:
        yield
    finally:
        if is_changed:
            matmul.allow_tf32 = True


def _is_among(x: torch.Tensor, arguments: Arguments) -> bool:
    return any(trees.overlap(x, argument) for argument in trees.tensors(arguments).values())
