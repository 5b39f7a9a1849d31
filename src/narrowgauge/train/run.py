"""Start a run, or resume one. Both return the command's exit status."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from narrowgauge.core import environment
from narrowgauge.core.backend import choose_backend
from narrowgauge.core.errors import UserError
from narrowgauge.train import checkpoint
from narrowgauge.train.device import choose_device, running_on
from narrowgauge.train.display import Display
from narrowgauge.train.folder import (
    CHECKPOINT,
    METRICS,
    PLOT,
    check_resumable,
    check_unused,
    latest_folder,
    locked,
    new_folder,
    remove_run,
)
from narrowgauge.train.loop import train_to_end, write_reports
from narrowgauge.train.metrics import Metrics, write_metrics
from narrowgauge.train.settings import Flags, Settings
from narrowgauge.train.text import Text
from narrowgauge.train.trainer import Trainer


def start_run(
    files: Sequence[Path], flags: Flags, out: Path | None, device_name: str | None, *, overwrite: bool
) -> int:
    device = choose_device(device_name)
    settings = flags.with_defaults(on_gpu=device.type == "cuda")
    text = Text(files, settings.config)
    metrics = Metrics(settings=settings, text=text.source, **_describe_hardware(settings, device))
    folder = out or new_folder()
    with locked(folder), running_on(device):
        if not overwrite:
            check_unused(folder)
        trainer = Trainer(settings, device)
        # Not before the new run is known to be able to start.
        remove_run(folder)
        return _train(trainer, text, metrics, folder, Display())


def resume_run(files: Sequence[Path], flags: Flags, out: Path | None, device_name: str | None) -> int:
    folder = out or latest_folder()
    check_resumable(folder)
    with locked(folder):
        saved = checkpoint.load_metrics(folder / CHECKPOINT)
        flags.check_agree_with(saved.settings)
        text = _reread_text(files, saved)
        device = choose_device(device_name or saved.device)
        with running_on(device):
            trainer = Trainer(saved.settings, device)
            trainer.load_state(checkpoint.load_state(folder / CHECKPOINT))
            return _continue(trainer, text, saved, folder, device)


def _reread_text(files: Sequence[Path], saved: Metrics) -> Text:
    text = Text(files or [Path(file) for file in saved.text.files], saved.settings.config)
    if text.source.sha256 != saved.text.sha256:
        original = " + ".join(saved.text.files) or "the standard library's source"
        raise UserError(
            f"the text differs from the {saved.text.size:,} bytes of {original} that the run used"
        )
    return text


def _continue(trainer: Trainer, text: Text, saved: Metrics, folder: Path, device: torch.device) -> int:
    display = Display()
    if saved.steps_taken == saved.settings.steps:
        display.say(f"The run in {folder} has already taken its {saved.steps_taken} steps")
        # It may have been killed between its last checkpoint and its reports.
        write_reports(saved, folder)
        _show_result(saved, folder, display)
        return 0
    metrics = dataclasses.replace(saved, text=text.source, **_describe_hardware(saved.settings, device))
    display.say(f"Resuming after step {saved.steps_taken}")
    if (metrics.device_name, metrics.backend) != (saved.device_name, saved.backend):
        display.say(f"It ran on {saved.device_name} ({saved.backend}), so rounding will differ from here")
    return _train(trainer, text, metrics, folder, display)


def _train(trainer: Trainer, text: Text, metrics: Metrics, folder: Path, display: Display) -> int:
    settings = metrics.settings
    # Finds an unwritable folder now, and not after hours of work.
    write_metrics(metrics, folder / METRICS)
    source = ", ".join(Path(file).name for file in metrics.text.files) or "Python's standard library"
    display.say(f"Model   {settings.preset} Qwen3-MoE, {settings.label}, seed {settings.seed}")
    display.say(f"Text    {metrics.text.size:,} bytes of {source}")
    display.say(f"Device  {metrics.device_name}, {metrics.backend} back end")
    display.say(f"Run     {folder}, {settings.steps} steps of {settings.config.tokens_per_step:,} tokens")
    stopped_by = train_to_end(trainer, text, metrics, folder, display)
    if stopped_by:
        display.say(f"Continue with: narrowgauge train --resume --out {shlex.quote(str(folder))}")
        return 128 + stopped_by
    _show_result(metrics, folder, display)
    return 0


def _show_result(metrics: Metrics, folder: Path, display: Display) -> None:
    _, loss = metrics.validation_loss[-1]
    display.say(f"Validation loss {loss:.4f} nats per byte, at {metrics.typical_speed:,.0f} tokens/s")
    display.say(f"Saved in {folder}: {METRICS}, {PLOT}, {CHECKPOINT}")


def _describe_hardware(settings: Settings, device: torch.device) -> dict[str, Any]:
    backend = choose_backend(device) if settings.experts == "narrowgauge" else "transformers"
    return {"device": device.type, "device_name": environment.device_name(device), "backend": backend}
