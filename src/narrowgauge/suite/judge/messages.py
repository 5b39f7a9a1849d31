"""What the command, the supervisor and the ranks send each other."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Status(enum.StrEnum):
    PASSED = enum.auto()
    # The solution ran, and broke a rule. Of several, the first here is reported.
    MUTATED_INPUT = enum.auto()
    ALIASED_OUTPUT = enum.auto()
    WRONG_RESULT = enum.auto()
    REACHED_HOST = enum.auto()
    TOO_MANY_BYTES = enum.auto()
    UNMATCHED_COLLECTIVE = enum.auto()
    # It did not run to its end.
    MISSING_FILE = enum.auto()
    SYNTAX_ERROR = enum.auto()
    NO_SOLUTION = enum.auto()
    RAISED = enum.auto()
    CRASHED = enum.auto()
    TIMED_OUT = enum.auto()
    # It is not to blame.
    UNKNOWN_PROBLEM = enum.auto()
    BAD_PROBLEM = enum.auto()
    REFUSED_RANKS = enum.auto()
    SETUP_FAILED = enum.auto()
    GENERATOR_FAILED = enum.auto()


# Rules of ours that ParallelKernelBench does not have.
STRICTER = (Status.MUTATED_INPUT, Status.ALIASED_OUTPUT)


class Topology(enum.StrEnum):
    CPU = enum.auto()
    OWN_GPUS = enum.auto()
    SHARED_GPU = enum.auto()


class Timing(NamedTuple):
    rounds: int = 5
    seconds: float = 0.3  # for each contender, over all rounds


@dataclass(frozen=True, kw_only=True)
class Task:
    problem: Path
    solution: Path | None  # None for the problem's own
    ranks: int
    placement: Topology
    size: str
    seed: int
    timeout: float  # for each step of the solution: its import, or one call
    timing: Timing | None = None
    # By ParallelKernelBench's conventions: sizes are aligned, and the stricter rules only reported.
    is_lenient: bool = False
    # Whether it needs ranks that have run nothing else, and then leaves them unfit for more.
    is_alone: bool = False


class Step(NamedTuple):
    """What a rank is about to do, in words that follow "in"."""

    name: str
    # The status if it raises.
    blame: Status = Status.RAISED

    def status(self, ending: Status) -> Status:
        """A crash or a hang is the solution's only in a step of its own."""
        return ending if self.blame == Status.RAISED else self.blame


class Meeting(NamedTuple):
    """Once every rank has sent one, each is sent all their values."""

    value: Any


class Fault(NamedTuple):
    status: Status
    message: str
    rank: int | None = None
    detail: str = ""


class Failure(Exception):
    """Ends a task on a rank, with a status of its own."""

    def __init__(self, status: Status, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


@dataclass
class Findings:
    """What one rank saw. The fault is the one that all ranks agreed on."""

    fault: Fault | None = None
    waived: list[Fault] = field(default_factory=list)  # the first breach of each stricter rule, if lenient
    device: str | None = None
    # The largest error of any output, as a share of what was allowed.
    error: float = 0.0
    library_collectives: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    # The mean over ranks.
    wire_bytes: int | None = None
    wire: str = "unobserved"  # or "observed", or "partly unobserved"
    wire_limit: int | None = None
    # By contender.
    timing: dict[str, dict[str, Any]] | None = None


@dataclass
class Outcome:
    fault: Fault | None
    # By rank, unless the task was cut short.
    findings: list[Findings] = field(default_factory=list)
    # What ranks printed, by rank.
    output: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def status(self) -> Status:
        return Status.PASSED if self.fault is None else self.fault.status
