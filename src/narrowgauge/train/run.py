"""Start a run, or resume one. Both return the command's exit status."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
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
    remove_shards,
    shards_folder,
)
from narrowgauge.train.loop import train_to_end, write_reports
from narrowgauge.train.metrics import Metrics, write_metrics
from narrowgauge.train.parallelism import ONE_PROCESS, Parallelism
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.settings import Flags, Settings
from narrowgauge.train.sharded_trainer import ShardedTrainer
from narrowgauge.train.text import Text
from narrowgauge.train.trainer import Trainer


def start_run(
    files: Sequence[Path],
    flags: Flags,
    out: Path | None,
    device_name: str | None,
    *,
    overwrite: bool,
    parallelism: Parallelism = ONE_PROCESS,
) -> int:
    ranks = parallelism.ranks
    device = choose_device(device_name, ranks.local_rank)
    settings = flags.with_defaults(on_gpu=device.type == "cuda")
    text = Text(files, settings.config)
    metrics = Metrics(
        settings=settings, text=text.source, **_describe_hardware(settings, device, parallelism)
    )
    with running_on(device):
        gpu_is_shared = _connect(metrics, parallelism, device)
        with _claiming(lambda: out or new_folder(), ranks) as folder:
            if ranks.is_first and not overwrite:
                check_unused(folder)
            trainer = _build_trainer(settings, device, parallelism, gpu_is_shared)
            # Not before the new run is known to be able to start, on every rank.
            ranks.barrier()
            if ranks.is_first:
                remove_run(folder)
            return _train(trainer, text, metrics, folder, parallelism)


def resume_run(
    files: Sequence[Path],
    flags: Flags,
    out: Path | None,
    device_name: str | None,
    *,
    parallelism: Parallelism = ONE_PROCESS,
) -> int:
    ranks = parallelism.ranks
    with _claiming(lambda: _resumable_folder(out), ranks) as folder:
        saved = checkpoint.load_metrics(folder / CHECKPOINT)
        flags.check_agree_with(saved.settings)
        text = _reread_text(files, saved)
        device = choose_device(device_name or saved.device, ranks.local_rank)
        hardware = _describe_hardware(saved.settings, device, parallelism)
        metrics = dataclasses.replace(saved, text=text.source, **hardware)
        with running_on(device):
            gpu_is_shared = _connect(metrics, parallelism, device)
            trainer = _build_trainer(saved.settings, device, parallelism, gpu_is_shared)
            checkpoint.restore(folder / CHECKPOINT, saved.steps_taken, trainer, ranks)
            if ranks.is_first:
                remove_shards(folder, keep=shards_folder(folder, saved.steps_taken))
            return _continue(trainer, text, saved, metrics, folder, parallelism)


@contextlib.contextmanager
def _claiming(choose_folder: Callable[[], Path], ranks: Ranks) -> Iterator[Path]:
    """Rank 0 chooses the folder and locks it, for all."""
    chosen = choose_folder() if ranks.is_first else Path()
    with locked(chosen) if ranks.is_first else contextlib.nullcontext():
        yield Path(ranks.all_gather(str(chosen))[0])


def _resumable_folder(out: Path | None) -> Path:
    folder = out or latest_folder()
    check_resumable(folder)
    return folder


def _connect(metrics: Metrics, parallelism: Parallelism, device: torch.device) -> bool:
    """Check that the ranks can train this run together, and join them. Returns whether they share a GPU."""
    parallelism.check_suits(metrics.settings)
    # Each node has a command line and files of its own.
    own = {
        "options": [repr(metrics.settings), device.type, *parallelism.options],
        "text": metrics.text.sha256,
    }
    everyone = parallelism.ranks.all_gather(own)
    for rank, other in enumerate(everyone):
        for name in own:
            if other[name] != everyone[0][name]:
                raise UserError(f"all ranks need the same {name}, but ranks 0 and {rank} differ")
    return parallelism.ranks.size > 1 and parallelism.ranks.connect(device)


def _build_trainer(
    settings: Settings, device: torch.device, parallelism: Parallelism, gpu_is_shared: bool
) -> Trainer:
    if parallelism.ranks.size == 1:
        return Trainer(settings, device)
    return ShardedTrainer(settings, device, parallelism, gpu_is_shared=gpu_is_shared)


def _reread_text(files: Sequence[Path], saved: Metrics) -> Text:
    text = Text(files or [Path(file) for file in saved.text.files], saved.settings.config)
    if text.source.sha256 != saved.text.sha256:
        original = " + ".join(saved.text.files) or "the standard library's source"
        raise UserError(
            f"the text differs from the {saved.text.size:,} bytes of {original} that the run used"
        )
    return text


def _continue(
    trainer: Trainer, text: Text, saved: Metrics, metrics: Metrics, folder: Path, parallelism: Parallelism
) -> int:
    display = Display(quiet=not parallelism.ranks.is_first)
    if saved.steps_taken == saved.settings.steps:
        display.say(f"The run in {folder} has already taken its {saved.steps_taken} steps")
        # It may have been killed between its last checkpoint and its reports.
        if parallelism.ranks.is_first:
            write_reports(saved, folder)
        _show_result(saved, folder, display)
        return 0
    display.say(f"Resuming after step {saved.steps_taken}")
    if (metrics.device_name, metrics.backend) != (saved.device_name, saved.backend):
        display.say(f"It ran on {saved.device_name} ({saved.backend}), so rounding will differ from here")
    return _train(trainer, text, metrics, folder, parallelism)


def _train(trainer: Trainer, text: Text, metrics: Metrics, folder: Path, parallelism: Parallelism) -> int:
    settings, ranks = metrics.settings, parallelism.ranks
    display = Display(quiet=not ranks.is_first)
    # Finds a folder that is unwritable, or that only one node has, now and not after hours of work.
    if ranks.is_first:
        write_metrics(metrics, folder / METRICS)
    ranks.barrier()
    if not os.path.exists(folder / METRICS):
        raise UserError(f"every node must see {folder}; give an --out on a shared file system")
    source = ", ".join(Path(file).name for file in metrics.text.files) or "Python's standard library"
    display.say(f"Model   {settings.preset} Qwen3-MoE, {settings.label}, seed {settings.seed}")
    display.say(f"Text    {metrics.text.size:,} bytes of {source}")
    display.say(f"Device  {metrics.device_name}, {metrics.backend} back end")
    display.say(f"Run     {folder}, {settings.steps} steps of {settings.config.tokens_per_step:,} tokens")
    stopped_by = train_to_end(trainer, text, metrics, folder, display, ranks)
    if stopped_by:
        command = "narrowgauge train" if ranks.size == 1 else "torchrun ... -m narrowgauge train"
        options = " ".join([*parallelism.options, "--resume --out", shlex.quote(str(folder))])
        display.say(f"Continue with: {command} {options}")
        return 128 + stopped_by
    _show_result(metrics, folder, display)
    return 0


def _show_result(metrics: Metrics, folder: Path, display: Display) -> None:
    _, loss = metrics.validation_loss[-1]
    display.say(f"Validation loss {loss:.4f} nats per byte, at {metrics.typical_speed:,.0f} tokens/s")
    shards = shards_folder(folder, metrics.steps_taken)
    names = [METRICS, PLOT, CHECKPOINT, *([f"{shards.name}/"] if shards.exists() else [])]
    display.say(f"Saved in {folder}: {', '.join(names)}")


def _describe_hardware(settings: Settings, device: torch.device, parallelism: Parallelism) -> dict[str, Any]:
    backend = choose_backend(device) if settings.experts == "narrowgauge" else "transformers"
    name = parallelism.describe(environment.device_name(device))
    return {"device": device.type, "device_name": name, "backend": backend}
