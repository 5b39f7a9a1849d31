"""What each setting of a `TransformerConfig` means for the experts: mapped, of no concern, or refused."""

import dataclasses
import inspect
from typing import Any, NoReturn

import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu, fused_bias_swiglu
from megatron.core.transformer.transformer_config import TransformerConfig

from narrowgauge.moe import Activation

_FUNCTIONS: dict[Any, dict[str, Any]] = {
    F.silu: {"function": "silu"},
    F.gelu: {"function": "gelu"},
    F.relu: {"function": "relu"},
    activations.squared_relu: {"function": "relu2"},
    activations.fast_gelu: {"function": "gelu_tanh"},
    activations.quick_gelu: {"function": "silu", "alpha": 1.702},
    fused_bias_geglu.quick_gelu: {"function": "silu", "alpha": 1.702},
}

# Why each setting must be at its default. No release has them all.
_REFUSED = {
    "they have no such activation": (
        "activation_func_tanh_clamp_scale",
        "activation_func_tanh_clamp_scale_linear",
        "use_te_activation_func",
    ),
    "they read each expert's whole matrix, with the gate first, from an ordinary parameter": (
        "expert_gtp_weight_remat_size",
        "fp4_param",
        "fp8_param",
        "moe_mlp_glu_interleave_size",
        "moe_single_grouped_bias",
        "moe_single_grouped_weight",
        "moe_virtual_expert_load_balance",
    ),
    "their recipe alone chooses their formats": (
        "moe_combine_bwd_dtype",
        "moe_dispatch_fwd_dtype",
        "quant_recipe",
        "use_kitchen",
    ),
    "they keep what they save for backward on the device, as it is": (
        "activation_func_fp8_input_store",
        "cpu_offloading",
        "moe_paged_stash",
    ),
    "they compute the weights' gradients along with the rows'": (
        "delay_wgrad_compute",
        "overlap_dispatch_backward_with_experts_wgrad",
    ),
    "its schedule may free rows that their backward pass reads": ("overlap_moe_expert_parallel_comm",),
    "it needs other kernels than theirs": (
        "batch_invariant_mode",
        "moe_megakernel_backend",
        "moe_ncclep_zero_copy",
        "moe_training_matches_inference",
        "use_transformer_engine_op_fuser",
    ),
}
_KEEP_PARTS_WIDE = ("first_last_layers_bf16", "fp8_wgrad", "keep_mtp_in_bf16")
_OFFLOADED = ("expert_fc1", "fused_group_mlp", "moe_act")

# A later release's setting that starts like this may change what the stock experts compute.
_OF_CONCERN = ("activation_func", "expert_", "glu_", "moe_")
# These do not: they are mapped, or belong to the router, the dispatchers or the shared experts.
_HARMLESS_FAMILIES = (
    *("moe_deepep_", "moe_flex_", "moe_hybridep_", "moe_permute_", "moe_router_", "moe_shared_expert_"),
    *("moe_shortcut_", "moe_token_"),
)
_HARMLESS = {
    *("activation_func", "activation_func_clamp_value", "glu_linear_offset", "moe_apply_probs_on_input"),
    *("expert_model_parallel_size", "expert_tensor_parallel_num_weight_shards"),
    *("expert_tensor_parallel_size", "moe_aux_loss_coeff", "moe_enable_deepep", "moe_enable_routing_replay"),
    *("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor", "moe_extended_tp"),
    *("moe_ffn_hidden_size", "moe_grad_scale_func", "moe_grouped_gemm", "moe_input_jitter_eps"),
    *("moe_latent_size", "moe_layer_freq", "moe_layer_recompute", "moe_num_hash_layers"),
    *("moe_pad_expert_input_to_capacity", "moe_pad_experts_for_cuda_graph_inference"),
    *("moe_per_layer_logging", "moe_use_grouped_tensor", "moe_use_norm_before_up_proj", "moe_z_loss_coeff"),
}


def check_settings(config: TransformerConfig, recipe: str) -> None:
    if not isinstance(config, TransformerConfig):
        raise TypeError(f"config must be a TransformerConfig; got {type(config).__name__}")
    if not config.num_moe_experts:
        raise ValueError(f"num_moe_experts must be set; got {config.num_moe_experts}")
    defaults = {field.name: _default(field) for field in dataclasses.fields(TransformerConfig)}
    changed = [name for name, default in defaults.items() if getattr(config, name) != default]
    for reason, names in _REFUSED.items():
        for name in changed:
            if name in names:
                _refuse(config, name, reason, f"Leave it at {defaults[name]!r}")
    for name in changed:
        if name in _KEEP_PARTS_WIDE and recipe != "bf16":
            reason = f"all their products, in every layer, follow the recipe {recipe!r}"
            _refuse(config, name, reason, f'Leave it at {defaults[name]!r}, or choose "bf16"')
        if name.startswith(_OF_CONCERN) and not name.startswith(_HARMLESS_FAMILIES) and name not in _HARMLESS:
            _refuse(config, name, "they do not know this setting", f"Leave it at {defaults[name]!r}")
    if config.fine_grained_activation_offloading and set(config.offload_modules) & set(_OFFLOADED):
        _refuse(config, "offload_modules", "they offload nothing", f"Leave out {', '.join(_OFFLOADED)}")
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        _refuse(config, "moe_router_topk", "moe_apply_probs_on_input is on", "Set it to 1")
    activation_of(config)


def activation_of(config: TransformerConfig) -> Activation:
    if config.activation_func not in _FUNCTIONS:
        known = ", ".join(dict.fromkeys(each.__name__ for each in _FUNCTIONS))
        _refuse(config, "activation_func", "they have no such activation", f"Choose one of {known}")
    function = _FUNCTIONS[config.activation_func]
    # As in the stock experts, the clamps and the offset belong to the gate.
    if not config.gated_linear_unit:
        return Activation(**function, gated=False)
    limit, fused = config.activation_func_clamp_value, fused_bias_swiglu.weighted_bias_swiglu_impl
    is_fused_swiglu = config.bias_activation_fusion and config.activation_func is F.silu
    if limit is not None and is_fused_swiglu and "clamp_value" not in inspect.signature(fused).parameters:
        reason = "this release's fused SwiGLU ignores it, so they would differ from the stock experts"
        _refuse(config, "activation_func_clamp_value", reason, "Turn bias_activation_fusion off")
    return Activation(**function, limit=limit, up_offset=config.glu_linear_offset)


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _refuse(config: TransformerConfig, name: str, reason: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"narrowgauge's experts cannot honour {name}={getattr(config, name)!r}: {reason}. "
        f"{remedy}, or keep the stock experts."
    )
