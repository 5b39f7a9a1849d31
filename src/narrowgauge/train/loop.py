"""The training loop: when to measure, validate, save and stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from narrowgauge.core.errors import UserError
from narrowgauge.train.checkpoint import save_checkpoint
from narrowgauge.train.display import Display
from narrowgauge.train.folder import CHECKPOINT, METRICS, PLOT
from narrowgauge.train.metrics import Metrics, write_metrics
from narrowgauge.train.plot import plot_runs
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.text import Text
from narrowgauge.train.trainer import Trainer

# Reading a loss waits for the GPU, so losses are read this many at a time.
STEPS_PER_READING = 10
SECONDS_PER_CHECKPOINT = 600.0
_VALIDATIONS_PER_RUN = 10
_MAX_STEPS_PER_VALIDATION = 500


def train_to_end(
    trainer: Trainer, text: Text, metrics: Metrics, folder: Path, display: Display, ranks: Ranks
) -> int:
    """Take the remaining steps and save. Returns the signal that stopped the run early, or else 0."""
    total = metrics.settings.steps
    readings_per_validation = math.ceil(total / _VALIDATIONS_PER_RUN / STEPS_PER_READING)
    steps_per_validation = min(readings_per_validation * STEPS_PER_READING, _MAX_STEPS_PER_VALIDATION)
    last_saved = time.monotonic()
    with _deferring_signals() as signals, display.live(metrics):
        while metrics.steps_taken < total:
            _take_steps(trainer, text, metrics, signals, ranks)
            display.show_progress(metrics)
            finished = metrics.steps_taken == total
            if finished or metrics.steps_taken % steps_per_validation == 0:
                _validate(trainer, text, metrics)
                display.show_validation(metrics)
                if ranks.is_first:
                    write_metrics(metrics, folder / METRICS)
            # Read once: a signal that comes during a save is handled by the next round.
            stopped_by = 0 if finished else ranks.all_reduce_max(signals[0] if signals else 0)
            if stopped_by:
                display.say(f"Stopping: saving step {metrics.steps_taken}")
            is_due = ranks.all_reduce_max(int(time.monotonic() - last_saved >= SECONDS_PER_CHECKPOINT))
            if finished or stopped_by or is_due:
                save_checkpoint(folder / CHECKPOINT, metrics, trainer.state(), ranks)
                if ranks.is_first:
                    write_reports(metrics, folder)
                # On the host, which has a longer deadline than the next step's kernels.
                ranks.barrier()
                last_saved = time.monotonic()
            if stopped_by:
                return stopped_by
    return 0


def write_reports(metrics: Metrics, folder: Path) -> None:
    write_metrics(metrics, folder / METRICS)
    plot_runs([folder], folder / PLOT)


def _take_steps(trainer: Trainer, text: Text, metrics: Metrics, signals: list[int], ranks: Ranks) -> None:
    """Train until the next reading is due or a signal has come, and record the results."""
    settings, first = metrics.settings, metrics.steps_taken
    end = min(first - first % STEPS_PER_READING + STEPS_PER_READING, settings.steps)
    started = time.perf_counter()
    results = []
    for step in range(first, end):
        results.append(trainer.step(step, text.training_batch(settings.seed, step)))
        if ranks.all_reduce_max(len(signals)):
            break
    readings = torch.stack(results).tolist()
    trainer.check()
    for loss, gradient_norm in readings:
        _check_finite("loss", loss, metrics.steps_taken + 1)
        # A bad gradient ruins the weights a step before the loss shows it.
        _check_finite("gradient norm", gradient_norm, metrics.steps_taken + 1)
        metrics.loss.append(loss)
        metrics.gradient_norm.append(gradient_norm)
    speed = len(results) * settings.config.tokens_per_step / (time.perf_counter() - started)
    metrics.tokens_per_second.append((metrics.steps_taken, round(speed, 1)))


def _validate(trainer: Trainer, text: Text, metrics: Metrics) -> None:
    loss = trainer.validate(text.validation_batches())
    trainer.check()
    _check_finite("validation loss", loss, metrics.steps_taken)
    metrics.validation_loss.append((metrics.steps_taken, loss))


def _check_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"training diverged: the {name} is {value} at step {step}; any earlier checkpoint is kept"
        )


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """Collect SIGINT, SIGTERM and SIGHUP in a list, so that they never land in the middle of an update."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a hang-up stays ignored.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    # Only the main thread may set handlers.
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {
        number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
