"""`load`: a checkpoint as a trainable model whose narrow weights keep their bytes.

We match and check the tensors from the files' headers, and then `reading` builds the model from them.
"""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.distributed.fsdp import is_fsdp_enabled
from transformers.initialization import meta_device_safe_creation_ops
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils.hub import cached_file, cached_files

from narrowgauge.core import checkpoint_configs
from narrowgauge.core.errors import check_choice, check_flag
from narrowgauge.core.tensor_files import SHARD_INDEX, WHOLE_MODEL, Checkpoint, read_index
from narrowgauge.gemm import RECIPES
from narrowgauge.integrations.transformers import freezing, layers, reading, splitting
from narrowgauge.integrations.transformers.matching import Matcher
from narrowgauge.integrations.transformers.switching import enable

_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
# These choose other files, or cut the weights as they are read.
_PLAIN_KEYWORDS = (
    "variant",
    "gguf_file",
    "state_dict",
    "distributed_config",
    "device_mesh",
    "tp_plan",
    "tp_size",
)


def load(
    path: str | os.PathLike[str],
    *,
    recipe: str = "fp8",
    frozen: str | None = None,
    exact: bool = False,
    expert_parallel: int | DeviceMesh | None = None,
    capacity: int | None = None,
    **keywords: Any,
) -> Any:
    """Open a checkpoint as a transformers model that is switched to narrowgauge, for training adapters on.

    Weights that are stored in FP8, MXFP4 or NVFP4 keep their bytes. They are frozen, and pass gradients on.

    Args:
        path: A folder, or a name on the hub.
        recipe: As in `ng.moe.experts`.
        frozen: "fp8", "mxfp4" or "nvfp4": narrow the experts to that format as they are read.
        exact: As in `ng.moe.experts`.
        expert_parallel: Split the experts over so many consecutive ranks, or over a mesh, as `split_experts`
            does. Each rank reads only its own. All ranks must make the call.
        capacity: With `expert_parallel`, as in `ng.moe.experts`.
        keywords: Those of `from_pretrained`, such as `device_map`, `dtype` and changes to the config.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a folder or a name on the hub; got {type(path).__name__}")
    check_choice("recipe", recipe, RECIPES)
    check_flag("exact", exact)
    if frozen is not None:
        check_choice("frozen", frozen, freezing.FROZEN)
    if keywords.pop("quantization_config", None) is not None:
        raise TypeError("load takes no quantization_config: it reads the checkpoint's, and frozen= narrows")
    if keywords.pop("experts_implementation", None) not in (None, layers.implementation_name(recipe, exact)):
        raise TypeError("load takes no other experts_implementation: recipe= and exact= choose it")
    if expert_parallel is not None:
        _check_can_split(keywords)
    elif capacity is not None:
        raise TypeError("load takes a capacity only with expert_parallel")
    mesh = None if expert_parallel is None else splitting.mesh_of(expert_parallel)
    path, wants_info = os.fspath(path), keywords.pop("output_loading_info", False)
    hub = {key: keywords.pop(key) for key in _HUB_KEYWORDS if keywords.get(key) is not None}

    folder = _folder(path, hub)
    if (quantization := checkpoint_configs.read_quantization_config(folder)) is not None:
        checkpoint_configs.check_quantization_config(quantization, folder)
    config, keywords = _config(folder, keywords)
    skeleton = _skeleton(config, path)
    # A model that we cannot run is refused before its weights are fetched.
    enable(skeleton)
    if mesh is not None:
        splitting.check_splittable(skeleton, mesh, capacity)

    stacks_floats = frozen is not None or mesh is not None
    others = [key for key in _PLAIN_KEYWORDS if keywords.get(key) is not None]
    files = None if others else _fetch_weights(path, hub)
    if files is None and (stacks_floats or quantization is not None):
        if others:
            raise TypeError(
                f"load takes no {others[0]} for a narrow checkpoint, or with frozen= or expert_parallel="
            )
        raise FileNotFoundError(f"{path!r} has neither {WHOLE_MODEL} nor {SHARD_INDEX}")
    with Checkpoint(files or folder) as checkpoint:
        match = None
        if files is not None:
            has_blocks = checkpoint_configs.promises_blocks(quantization)
            matcher = Matcher(
                skeleton, checkpoint, has_blocks=has_blocks, key_mapping=keywords.get("key_mapping")
            )
            match = matcher.match(stacks_floats=stacks_floats)
        if match is not None and match.needs_our_reader:
            model, info = reading.read_model(skeleton, config, match, frozen, mesh, keywords)
            model.name_or_path = model.config.name_or_path = path
            if model.can_generate() and keywords.get("generation_config") is None:
                model.generation_config = _generation_config(path, hub) or model.generation_config
        else:
            model, info = type(skeleton).from_pretrained(
                path, config=config, output_loading_info=True, **hub, **keywords
            )
        if files is not None:
            # For `export`: transformers widens some, and which ones depends on its release.
            model._narrowgauge_stored_dtypes = {
                name: each.dtype for name, each in checkpoint.tensors().items() if each.dtype.itemsize == 2
            }
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"{path!r} has no tensor for {missing[0]!r}{more}, which would be left random")
    enable(model, recipe=recipe, exact=exact)
    if mesh is not None:
        splitting.split(model, mesh, capacity)
    return (model, info) if wants_info else model


def _folder(path: str, hub: dict[str, Any]) -> Path:
    """Where config.json is, or has been downloaded to. The other files come to lie beside it."""
    if os.path.isfile(path):
        raise NotADirectoryError(
            f"path must be a model's folder, or its name on the hub; got the file {path!r}"
        )
    if os.path.isfile(os.path.join(path, "adapter_config.json")):
        raise ValueError(
            f"{path!r} holds an adapter: load its base model, and give that to PeftModel.from_pretrained"
        )
    if not os.path.isdir(path) and (os.path.isabs(path) or path.startswith(".") or path.count("/") > 1):
        raise FileNotFoundError(f"there is no folder {path!r}")
    if (config := cached_file(path, "config.json", **hub)) is None:
        raise FileNotFoundError(f"{path!r} has no config.json")
    return Path(config).parent


def _fetch_weights(path: str, hub: dict[str, Any]) -> Path | None:
    """What to open as a `Checkpoint`. None if it is not in safetensors."""
    if (whole := _optional_file(path, WHOLE_MODEL, hub)) is not None:
        return whole
    if (index := _optional_file(path, SHARD_INDEX, hub)) is not None and not os.path.isdir(path):
        shards = sorted(set(read_index(index).values()))
        cached_files(path, shards, _raise_exceptions_for_missing_entries=False, **hub)
    return index


def _optional_file(path: str, name: str, hub: dict[str, Any]) -> Path | None:
    file = cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)
    return None if file is None else Path(file)


def _config(folder: Path, keywords: dict[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """With the caller's changes and without `quantization_config`; and the keywords that are left."""
    # Only transformers' own classes have experts that we can run.
    keywords = {
        key: value for key, value in keywords.items() if key not in ("trust_remote_code", *_HUB_KEYWORDS)
    }
    dtypes = {key: keywords.pop(key) for key in ("dtype", "torch_dtype") if key in keywords}
    if isinstance(given := keywords.pop("config", None), PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config, keywords = AutoConfig.from_pretrained(
            given or folder, return_unused_kwargs=True, trust_remote_code=False, **keywords
        )
        keywords.pop("name_or_path", None)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config, keywords | dtypes


def _skeleton(config: PreTrainedConfig, path: str) -> Any:
    """The model, on the meta device."""
    cls, config = _model_class(config), copy.deepcopy(config)
    config.name_or_path = ""  # or `enable` would take it for one that from_pretrained has misread
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            return cls(config)
    except KeyError as error:  # such as an unknown activation
        raise ValueError(
            f"the config of {path!r} names {error}, which {cls.__name__} does not know"
        ) from error


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if (
            isinstance(named, type)
            and issubclass(named, PreTrainedModel)
            and named.config_class is type(config)
        ):
            return named
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"architectures in config.json must name a class of transformers for {config.model_type!r}; "
            f"got {config.architectures!r}"
        )
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _generation_config(path: str, hub: dict[str, Any]) -> GenerationConfig | None:
    file = _optional_file(path, "generation_config.json", hub)
    return None if file is None else GenerationConfig.from_pretrained(file.parent)


def _check_can_split(keywords: dict[str, Any]) -> None:
    if is_deepspeed_zero3_enabled() or is_fsdp_enabled():
        setting = "FSDP's cpu_ram_efficient_loading" if is_fsdp_enabled() else "DeepSpeed's ZeRO-3"
        raise ValueError(f"expert_parallel has each rank load its own experts, so turn {setting} off")
    if keywords.get("device_map") is not None:
        raise TypeError(
            "load takes no device_map with expert_parallel: the experts go to this rank's device, and the "
            "rest stays on the host for FSDP2 to shard"
        )
