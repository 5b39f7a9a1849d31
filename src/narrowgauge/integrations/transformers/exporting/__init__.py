"""`export`: a model's experts, rounded as its recipe rounds them, in a checkpoint that servers load."""

import collections
import contextlib
import copy
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.logging import tqdm

from narrowgauge.core.errors import check_choice, check_dtype, printable
from narrowgauge.core.files import filling
from narrowgauge.core.tensor_files import SHARD_INDEX, WHOLE_MODEL
from narrowgauge.integrations.transformers.exporting import calibration as calibrating
from narrowgauge.integrations.transformers.exporting import layouts, rounding, weights
from narrowgauge.integrations.transformers.exporting.weights import Weight
from narrowgauge.integrations.transformers.freezing import FROZEN

_CONFIG = "config.json"
_SIGNS_OF_A_MODEL = (_CONFIG, WHOLE_MODEL, SHARD_INDEX, "pytorch_model.bin", "adapter_config.json")


@dataclass(frozen=True, repr=False)
class Exported:
    folder: Path
    # For each kind of narrow tensor, the norm of what rounding changed, over the norm.
    errors: dict[str, float]

    def __repr__(self) -> str:
        width = max(map(len, self.errors))
        lines = "".join(f"\n  {printable(kind):{width}}  {error:.2%}" for kind, error in self.errors.items())
        return f"wrote {printable(str(self.folder))}, with these errors of rounding:{lines}"


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str = "fp8",
    layout: str | None = None,
    tokenizer: Any = None,
    calibration: Iterable[Any] | None = None,
    dtype: torch.dtype | None = None,
) -> Exported:
    """Write a model for serving, with its routed experts in a narrow format. The model is left unchanged.

    If any weight is sharded or split, all ranks must make the call, and rank 0 writes.

    Args:
        model: A model of transformers, which may be wrapped. Its active LoRA adapters are merged.
        folder: It must not hold a model yet.
        format: "fp8" (128x128 blocks), "mxfp4" or "nvfp4".
        layout: "modelopt" for NVFP4 in ModelOpt's layout. By default FP8 is in DeepSeek's, gpt-oss in its
            own, and all else in compressed-tensors'.
        tokenizer: Anything with `save_pretrained`, such as a tokenizer or a processor.
        calibration: Batches for NVFP4's static scales of the activations: token ids, or dicts of keywords.
        dtype: What the model computes in, to which weights are rounded first, as autocast does. By default
            the model's own, or bfloat16 for a model in float32.
    """
    check_choice("format", format, FROZEN)
    if calibration is not None and format != "nvfp4":
        raise ValueError(f"only nvfp4 has static scales of activations, so {format} takes no calibration")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have save_pretrained; got {type(tokenizer).__name__}")
    folder, found = Path(folder), weights.find_weights(model, FROZEN[format])
    dtype = dtype or (torch.bfloat16 if found.model.dtype == torch.float32 else found.model.dtype)
    check_dtype("dtype", dtype)
    publisher = layouts.choose(found, format, layout)
    narrow = [weight for layer in found.layers for weight in layer if weight.is_narrow]
    with _together(found.is_sharded):
        places = {weight.name: publisher.place(found.model, weight) for weight in narrow}
        check_is_free(folder)
        for layer in found.layers:
            for weight in layer:
                rounding.check(weight, FROZEN[format], dtype)
    ranges = {} if calibration is None else calibrating.measure(model, found, calibration)

    is_writer = not found.is_sharded or dist.get_rank() == 0
    errors: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    files: dict[str, str] = {}
    floats, size = set(), 0
    with contextlib.ExitStack() as stack:
        with _together(found.is_sharded):
            scratch = stack.enter_context(filling(folder, (SHARD_INDEX, _CONFIG))) if is_writer else folder
            check_is_free(folder)
        for number, layer in enumerate(tqdm(found.layers, desc="Exporting", disable=not is_writer), 1):
            gathered = [weight.gather() for weight in layer]
            with _together(found.is_sharded):
                if not is_writer:
                    continue
                tensors = _floats(found, [each for each in gathered if not each.is_narrow], dtype)
                floats |= {name for name, each in tensors.items() if each.dim() == 2}
                for weight in (each for each in gathered if each.is_narrow):
                    matrices, squares = rounding.round_weight(weight, FROZEN[format], dtype)
                    errors[weight.kind] += squares
                    tensors |= publisher.tensors(places[weight.name], matrices, ranges.get(weight.name))
                file = f"model-{number:05}-of-{len(found.layers):05}.safetensors"
                size += _save(tensors, scratch / file)
                files |= dict.fromkeys(tensors, file)
                del gathered, tensors
        with _together(found.is_sharded):
            if is_writer:
                kept = {name.removesuffix(".weight") for name in floats} | found.float_layers
                quantization = publisher.config(sorted(kept), is_calibrated=bool(ranges))
                _write_json({"metadata": {"total_size": size}, "weight_map": files}, scratch / SHARD_INDEX)
                if tokenizer is not None:
                    tokenizer.save_pretrained(scratch)
                _save_configs(found, quantization, dtype, scratch)
                stack.close()
    ratios = [
        {kind: float(changed / total.clamp(min=1e-300)) ** 0.5 for kind, (changed, total) in errors.items()}
    ]
    if found.is_sharded:
        dist.broadcast_object_list(ratios)
    return Exported(folder, ratios[0])


def check_is_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{str(folder)!r} must be a folder; it is a file")
    for name in _SIGNS_OF_A_MODEL:
        if (folder / name).exists():
            raise FileExistsError(
                f"{str(folder)!r} already holds a model: it has {name}. Choose a new folder."
            )


@contextlib.contextmanager
def _together(is_sharded: bool) -> Iterator[None]:
    """One rank's error is raised on all, or they would wait for it in the next gather."""
    if not is_sharded:
        yield
        return
    errors: list[Any] = [None] * dist.get_world_size()
    try:
        yield
    except Exception as error:
        dist.all_gather_object(errors, f"{type(error).__name__}: {error}")
        raise
    dist.all_gather_object(errors, None)
    for rank, error_there in enumerate(errors):
        if error_there is not None:
            raise RuntimeError(f"export failed on rank {rank}, with {error_there}")


def _floats(found: weights.FoundWeights, layer: list[Weight], dtype: torch.dtype) -> dict[str, Tensor]:
    """Under the checkpoint's names. transformers may join or split some, so it gets a whole layer's."""
    values = {weight.name: weight.values().to("cpu", weight.dtype_in(dtype)) for weight in layer}
    tensors = dict(revert_weight_conversion(found.model, values))
    stored = getattr(found.model, "_narrowgauge_stored_dtypes", {})
    for name, wide in tensors.items():
        # One that loading widened goes back as it came, unless training has used the extra bits.
        if wide.dtype == torch.float32 and stored.get(name) == dtype and wide.to(dtype).float().equal(wide):
            tensors[name] = wide.to(dtype)
    return tensors


def _save(tensors: dict[str, Tensor], path: Path) -> int:
    # safetensors refuses views of one tensor.
    own = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    try:
        save_file(own, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from None
    return sum(each.nbytes for each in own.values())


def _save_configs(
    found: weights.FoundWeights, quantization: dict[str, Any], dtype: torch.dtype, folder: Path
) -> None:
    config = copy.deepcopy(found.model.config)
    config.architectures = [type(found.model).__name__.removeprefix("FSDP")]
    config.quantization_config = quantization
    for each in (config, config.get_text_config(decoder=True)):
        each.dtype = dtype
        if found.is_untied:
            each.tie_word_embeddings = False
    config.save_pretrained(folder)
    if found.model.can_generate():
        # `save_pretrained` would refuse settings that some released models have.
        found.model.generation_config.to_json_file(folder / "generation_config.json")


def _write_json(document: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
