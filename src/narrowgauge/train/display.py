"""What a run shows: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from narrowgauge.core.errors import printable
from narrowgauge.train.metrics import Metrics


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(
            markup=False,
            emoji=False,
            highlight=False,
            quiet=quiet,
            force_interactive=False if quiet else None,
        )
        self._progress = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._progress.add_task("warming up")

    def say(self, line: str) -> None:
        encoding = self._console.encoding
        self._console.print(
            printable(line).encode(encoding, "backslashreplace").decode(encoding), soft_wrap=True
        )

    @contextlib.contextmanager
    def live(self, metrics: Metrics) -> Iterator[None]:
        self._progress.reset(self._task, total=metrics.settings.steps, completed=metrics.steps_taken)
        with self._progress if self._console.is_interactive else contextlib.nullcontext():
            yield

    def show_progress(self, metrics: Metrics) -> None:
        self._progress.update(self._task, completed=metrics.steps_taken, description=_status(metrics))

    def show_validation(self, metrics: Metrics) -> None:
        step, loss = metrics.validation_loss[-1]
        total = str(metrics.settings.steps)
        self.say(f"step {step:>{len(total)}}/{total}  validation {loss:.4f}  {_status(metrics)}")


def _status(metrics: Metrics) -> str:
    _, speed = metrics.tokens_per_second[-1]
    return f"loss {metrics.loss[-1]:.4f}  {speed:,.0f} tokens/s  {metrics.backend}"
