"""The byte-level Qwen3-MoE and its losses."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers import AttentionInterface, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRMSNorm, Qwen3MoeRotaryEmbedding

from narrowgauge.integrations.transformers import IMPLEMENTATIONS
from narrowgauge.moe import load_balancing_loss
from narrowgauge.train.settings import Settings
from narrowgauge.train.weights import draw_weights

# Under the name "sdpa", transformers waits for the GPU in every forward pass to look for packed
# sequences. Under a name of our own it builds no mask, and the same function is plainly causal.
_CAUSAL_ATTENTION = "narrowgauge_causal"
AttentionInterface.register(_CAUSAL_ATTENTION, sdpa_attention_forward)


class _FusedNorm(nn.RMSNorm):
    """Qwen3's norm, which in eager mode takes six passes each way, as one float32 kernel."""

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)
        return normed.to(torch.promote_types(x.dtype, self.weight.dtype))


def build_model(
    settings: Settings, device: torch.device, shard: Callable[[Qwen3MoeForCausalLM], None] | None = None
) -> Qwen3MoeForCausalLM:
    """Float32 weights, drawn on `device` from the run's seed.

    `shard` is given the model before it has any memory, so only what it leaves to this rank is allocated.
    """
    torch.manual_seed(settings.seed)
    model = _build_on_meta(settings)
    if shard is not None:
        shard(model)
    if device.type != "meta":
        model.to_empty(device=device)
        draw_weights(model, settings.seed, model.config.initializer_range)
        with device:
            # It holds the only buffers.
            model.model.rotary_emb = Qwen3MoeRotaryEmbedding(model.config)
    return model


def _build_on_meta(settings: Settings) -> Qwen3MoeForCausalLM:
    preset = settings.config
    config = Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=preset.layers,
        hidden_size=preset.hidden,
        num_attention_heads=preset.heads,
        num_key_value_heads=preset.kv_heads,
        num_experts=preset.num_experts,
        num_experts_per_tok=preset.top_k,
        moe_intermediate_size=preset.expert_width,
        norm_topk_prob=True,
        max_position_embeddings=preset.sequence_length,
        use_cache=False,
    )
    config.head_dim = preset.head_dim
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config)
        for name, module in list(model.named_modules()):
            if isinstance(module, Qwen3MoeRMSNorm):
                model.set_submodule(name, _FusedNorm(len(module.weight), module.variance_epsilon))
    model.set_attn_implementation(_CAUSAL_ATTENTION)
    is_ours = settings.experts == "narrowgauge"
    model.set_experts_implementation(IMPLEMENTATIONS[settings.recipe] if is_ours else settings.experts)
    for weight in _expert_weights(model).values():
        weight.requires_grad_(not settings.freeze_experts)
    return model


def predict(model: Qwen3MoeForCausalLM, inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The logits of each next byte, and each layer's router logits."""
    device_type = inputs.device.type
    arguments = {"input_ids": inputs, "output_router_logits": True}
    # The decoder is called directly, because the full model's balancing loss waits for the GPU.
    if model.config._experts_implementation == "grouped_mm" and torch.is_autocast_enabled(device_type):
        # torch's grouped GEMM ignores autocast, and a float32 baseline would flatter us.
        dtype = torch.get_autocast_dtype(device_type)
        # FSDP2 casts the sharded ones as it gathers them.
        weights = {
            name: w.to(dtype) for name, w in _expert_weights(model).items() if not isinstance(w, DTensor)
        }
        output = torch.func.functional_call(model.model, weights, kwargs=arguments)
    else:
        output = model.model(**arguments)
    return model.lm_head(output.last_hidden_state), output.router_logits


class Predictor(nn.Module):
    """`predict` as a module, which FSDP2 needs for its root."""

    def __init__(self, model: Qwen3MoeForCausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        return predict(self.model, inputs)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Nats for each byte."""
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")


def balancing_loss(router_logits: tuple[Tensor, ...], top_k: int) -> Tensor:
    """The Switch Transformer loss, averaged over layers: 1 when the load is even, more when it is not."""
    return torch.stack([load_balancing_loss(layer, top_k) for layer in router_logits]).mean() / top_k


def balancing_loss_part(
    router_logits: tuple[Tensor, ...], top_k: int, all_tokens: int, sum_over_ranks: Callable[[Tensor], Tensor]
) -> Tensor:
    """One rank's term of `balancing_loss` over the tokens of all ranks.

    That loss multiplies each expert's load by its mean probability. Only the probability has a gradient, so
    with the load of the whole batch, the ranks' terms and their gradients add up to the whole.
    """
    logits = torch.stack(router_logits).float()  # (layers, tokens, experts)
    chosen = torch.zeros_like(logits).scatter(2, logits.detach().topk(top_k, dim=2).indices, 1.0)
    load = sum_over_ranks(chosen.sum(1)) / all_tokens
    probability = logits.softmax(dim=2).sum(1) / all_tokens
    return logits.shape[2] * (load * probability).sum(1).mean() / top_k


def _expert_weights(model: Qwen3MoeForCausalLM) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.model.named_parameters() if ".experts." in name}
