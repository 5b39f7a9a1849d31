"""A checkpoint's `quantization_config`.

The tensors themselves tell their layout. The config tells what they cannot: other blocks may need just as
many scales, and integers or rotated weights look like any others.
"""

import json
from pathlib import Path
from typing import Any

_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt")
_MODELOPT = (
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
)
_UNTRAINABLE = {
    "gptq": "GPTQ",
    "awq": "AWQ",
    "bitsandbytes": "bitsandbytes",
    "auto-round": "AutoRound",
    "hqq": "HQQ",
    "aqlm": "AQLM",
}


def untrainable(subject: str, format: str) -> ValueError:
    return ValueError(
        f"{subject} is in {format}, a format that narrowgauge cannot train. Use the model's FP8, MXFP4 or "
        "NVFP4 release, or its bfloat16 one with frozen=."
    )


def read_quantization_config(folder: Path) -> object:
    """None if there is none, or no readable config.json."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return config.get("quantization_config") or (config.get("text_config") or {}).get(
            "quantization_config"
        )
    except (OSError, ValueError, AttributeError, RecursionError):
        return None


def method_of(config: dict[str, Any]) -> Any:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return config.get("quant_method", "modelopt" if _algorithm(config) else None)


def _algorithm(config: dict[str, Any]) -> Any:
    """ModelOpt's. Its older exports nest it, as hf_quant_config.json does."""
    nested = config.get("quantization")
    return (nested if isinstance(nested, dict) else config).get("quant_algo")


def check_quantization_config(config: object, folder: Path) -> None:
    where = repr(str(folder / "config.json"))
    if not isinstance(config, dict):
        raise ValueError(f"quantization_config in {where} must be an object; got {config!r}")
    check_block_size(config, folder)
    method = method_of(config)
    if isinstance(method, str) and method.lower() in _UNTRAINABLE:
        raise untrainable(repr(str(folder)), _UNTRAINABLE[method.lower()])
    if method not in _METHODS:
        raise ValueError(
            f"the quantization_config in {where} is unknown: quant_method must be one of "
            f"{', '.join(map(repr, _METHODS))}; got {method!r}"
        )
    if method == "modelopt" and str(algorithm := _algorithm(config) or "FP8").upper() not in _MODELOPT:
        raise untrainable(repr(str(folder)), f"ModelOpt's {algorithm!r}")
    if config.get("transform_config"):
        raise untrainable(repr(str(folder)), "compressed-tensors' rotated weights (transform_config)")
    for name, weights in weight_schemes(config).items():
        if weights.get("type", "int") != "float" or weights.get("symmetric") is False:
            scheme = f"{weights.get('type', 'int')}{weights.get('num_bits', '')}"
            raise untrainable(f"{name!r} of {where}", f"the {method} scheme {scheme!r}")


def check_block_size(config: object, folder: Path) -> None:
    if not isinstance(config, dict):
        return
    sizes = [("weight_block_size", config.get("weight_block_size"))]
    sizes += [
        ("block_structure", weights.get("block_structure")) for weights in weight_schemes(config).values()
    ]
    for key, size in sizes:
        is_mx = size == [1, 32] and config.get("quant_method") == "mxfp8"
        if size not in (None, [128, 128], "128x128") and not is_mx:
            raise ValueError(f"{key} in {str(folder / 'config.json')!r} must be [128, 128]; got {size!r}")


def promises_blocks(config: object) -> bool:
    return isinstance(config, dict) and config.get("weight_block_size") is not None


def weight_schemes(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    groups = config.get("config_groups")
    return {
        name: group["weights"]
        for name, group in (groups.items() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and isinstance(group.get("weights"), dict)
    }
