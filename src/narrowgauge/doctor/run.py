"""The order of the checks, what goes on after a failure, and the report."""

import collections
from collections.abc import Iterable
from operator import methodcaller

from narrowgauge.core.errors import printable
from narrowgauge.doctor.checks import CHECKS
from narrowgauge.doctor.supervisor import Interrupted, Supervisor, Verdict
from narrowgauge.doctor.worker import Outcome, Status, Step

_SYMMETRIC, _DISTRIBUTED = "symmetric memory", "torch.distributed"
# A link that is down would otherwise cost a deadline for every check.
_MOST_TIMEOUTS_IN_A_ROW = 3
_STARTUP: dict[str, Step] = {"devices": methodcaller("find_device"), "process group": methodcaller("join")}


def check_ranks(timeout: float) -> int:
    """Every rank that torchrun started calls this. Returns the exit status."""
    supervisor = Supervisor(timeout)
    with supervisor.supervising():
        status = _Examination(supervisor).run()
        supervisor.part()
    return status


class _Examination:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._speaks = supervisor, supervisor.rank == 0
        self._current = "start-up"
        self._failures: list[str] = []
        self._summaries: list[str] = []

    def run(self) -> int:
        try:
            self._supervisor.meet()
            self._say(f"Checking {self._supervisor.size} ranks")
            if all(not self._take(name, step).failed for name, step in _STARTUP.items()):
                is_possible = self._check_transport(_SYMMETRIC, methodcaller("use_symmetric_memory"))
                self._check_transport(
                    _DISTRIBUTED, methodcaller("use_distributed", may_be_symmetric=is_possible)
                )
        except Interrupted as stop:
            self._report_interruption(stop)
        self._say("", *self._summaries, *(f"FAILED: {failure}" for failure in self._failures))
        return 1 if self._failures else 0

    def _check_transport(self, transport: str, choose: Step) -> bool:
        """Returns False if no rank can have it."""
        self._say("", f"On {transport}")
        passed, ran, timeouts = 0, 0, 0
        choice = self._take("transport", choose, transport) if self._revive(transport) else None
        if choice and all(outcome.status == Status.UNAVAILABLE for outcome in choice.outcomes.values()):
            reasons = "; ".join(dict.fromkeys(outcome.text for outcome in choice.outcomes.values()))
            self._summaries.append(f"{transport}: not used, because {reasons}")
            return False
        for name in CHECKS if choice and not choice.failed else ():
            if timeouts == _MOST_TIMEOUTS_IN_A_ROW or not self._revive(transport, choose):
                break
            verdict = self._take(name, methodcaller("check", name), transport)
            passed, ran = passed + (not verdict.failed), ran + 1
            timeouts = timeouts + 1 if verdict.timed_out else 0
        summary = f"{transport}: {passed} of {len(CHECKS)} checks passed"
        if ran < len(CHECKS):
            why = (
                f"{timeouts} in a row timed out"
                if timeouts == _MOST_TIMEOUTS_IN_A_ROW
                else "it did not start"
            )
            summary += f", and {len(CHECKS) - ran} did not run, because {why}"
        if choice and choice.status == Status.UNAVAILABLE:
            summary += f"; not used by {_name_ranks(_ranks_with(choice, Status.UNAVAILABLE))}"
        self._summaries.append(summary)
        return True

    def _revive(self, transport: str, choose: Step | None = None) -> bool:
        """If a failure cost the ranks their workers, bring new ones as far. Returns whether that worked."""
        if self._supervisor.has_worker:
            return True
        steps = _STARTUP | ({"transport": choose} if choose else {})
        for name, step in steps.items():
            if self._take(f"{name}, again", step, transport, quietly=True).failed:
                self._supervisor.dismiss_worker()
                return False
        return True

    def _take(self, name: str, step: Step, transport: str | None = None, *, quietly: bool = False) -> Verdict:
        self._current = name if transport is None else f"{name}, on {transport}"
        verdict = self._supervisor.take(step)
        if verdict.failed:
            self._failures.append(f"{self._current}: {_blame(verdict)}")
        if verdict.failed or not quietly:
            is_used = any(outcome.status == Status.PASSED for outcome in verdict.outcomes.values())
            word = "FAILED" if verdict.failed else "passed" if is_used else "not used"
            self._say(f"  {name:<38}{word:<10}{verdict.seconds:5.1f} s")
            self._say(*(f"      {line}" for line in _details(verdict)))
        return verdict

    def _report_interruption(self, stop: Interrupted) -> None:
        # If rank 0 is missing, the first of the others reports.
        self._speaks = set(stop.absent) >= set(range(self._supervisor.rank))
        if stop.absent:
            what = "never arrived" if self._current == "start-up" else "died or stopped answering"
            cause = f"{_name_ranks(stop.absent)} {what}"
        else:
            cause = f"{_name_ranks(stop.signals)} got {next(iter(stop.signals.values()))}"
        self._failures.append(f"{self._current}: {cause}, so nothing more was checked")

    def _say(self, *lines: str) -> None:
        if self._speaks and lines:
            print(*map(printable, lines), sep="\n", flush=True)


def _details(verdict: Verdict) -> list[str]:
    """One line for each distinct outcome, the likeliest cause first."""
    ranks: dict[Outcome, list[int]] = collections.defaultdict(list)
    for rank, outcome in verdict.outcomes.items():
        ranks[outcome].append(rank)
    ordered = sorted(ranks, key=lambda outcome: -outcome.status)
    return [f"{_name_ranks(ranks[outcome])}: {outcome.text}" for outcome in ordered if outcome.text]


def _blame(verdict: Verdict) -> str:
    """Ranks that stalled in different places may be the cause or only waiting for it, so all are named."""
    ranks = _ranks_with(verdict, verdict.status)
    is_one_story = len({verdict.outcomes[rank] for rank in ranks}) == 1
    return _details(verdict)[0] if is_one_story else f"{_name_ranks(ranks)}, as above"


def _ranks_with(verdict: Verdict, status: Status) -> list[int]:
    return [rank for rank, outcome in verdict.outcomes.items() if outcome.status == status]


def _name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 3", or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if listed.isdigit() else f"ranks {listed}"
