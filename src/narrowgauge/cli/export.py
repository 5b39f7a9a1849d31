"""`narrowgauge export`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from narrowgauge.cli.extras import require_peft, require_transformers
from narrowgauge.cli.terminal import outliving_terminal
from narrowgauge.core.errors import UserError, check_choice

_LENGTH, _MOST_BATCHES = 512, 128


def export(
    model: Annotated[str, typer.Argument(help="A model's folder, or its name on the hub.")],
    out: Annotated[Path, typer.Argument(help="A folder that holds no model yet.")],
    format: Annotated[str, typer.Option(help="The experts' format: fp8, mxfp4 or nvfp4.")] = "fp8",
    layout: Annotated[str | None, typer.Option(help="modelopt, for NVFP4 in ModelOpt's layout.")] = None,
    adapter: Annotated[Path | None, typer.Option(help="The folder of a LoRA adapter to merge.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Text in UTF-8, for NVFP4's static scales of the activations.")
    ] = None,
) -> None:
    """Write a model for serving, with its experts in a narrow format."""
    require_transformers("export")
    if adapter is not None:
        require_peft("--adapter")
    from narrowgauge.integrations.transformers import exporting, load
    from narrowgauge.integrations.transformers.freezing import FROZEN

    try:
        with outliving_terminal():
            # Before the model is read.
            check_choice("--format", format, FROZEN)
            if format != "nvfp4" and (layout or calibration):
                raise ValueError(f"--layout and --calibration need --format nvfp4; got {format}")
            if adapter is not None and not (adapter / "adapter_config.json").is_file():
                raise ValueError(f"{str(adapter)!r} must be a folder with an adapter_config.json")
            exporting.check_is_free(out)
            tokenizer = _tokenizer(model)
            batches = None if calibration is None else _batches(calibration, tokenizer)
            # Only calibration runs the model.
            where = "auto" if batches and torch.cuda.is_available() else None
            opened = load(model, recipe="bf16", device_map=where)
            if adapter is not None:
                from peft import PeftModel

                opened = PeftModel.from_pretrained(opened, adapter)
            options: dict[str, Any] = {"layout": layout, "tokenizer": tokenizer, "calibration": batches}
            print(exporting.export(opened, out, format=format, **options))
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None


def _tokenizer(model: str) -> Any:
    from transformers.models.auto import AutoTokenizer
    from transformers.utils.hub import cached_file

    has_one = cached_file(model, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
    return has_one and AutoTokenizer.from_pretrained(model)


def _batches(file: Path, tokenizer: Any) -> list[torch.Tensor]:
    if tokenizer is None:
        raise ValueError("--calibration needs the model's tokenizer, and it has none")
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(16 * _LENGTH * _MOST_BATCHES)
    except UnicodeError as error:
        raise ValueError(f"{str(file)!r} must be text in UTF-8: {error}") from None
    if not text.strip():
        raise ValueError(f"{str(file)!r} has no text")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    return list(tokens.split(_LENGTH, dim=1)[:_MOST_BATCHES])
