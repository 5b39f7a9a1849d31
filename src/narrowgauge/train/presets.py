"""Model sizes, each with the hyperparameters that suit it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    num_experts: int
    top_k: int
    expert_width: int
    batch_size: int
    sequence_length: int
    validation_sequences: int
    default_steps: int
    learning_rate: float
    warmup_fraction: float = 0.1
    weight_decay: float = 0.1
    max_gradient_norm: float = 1.0
    balancing_weight: float = 0.01

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length


# The learning rates are low on purpose: at higher ones, rounding alone can move the final loss by over 1%,
# which hides the difference between recipes.
PRESETS = {
    "tiny": Preset(
        layers=2,
        hidden=128,
        heads=4,
        kv_heads=2,
        head_dim=32,
        num_experts=4,
        top_k=2,
        expert_width=128,
        batch_size=8,
        sequence_length=64,
        validation_sequences=32,
        default_steps=200,
        learning_rate=1e-3,
    ),
    "small": Preset(
        layers=4,
        hidden=512,
        heads=8,
        kv_heads=4,
        head_dim=64,
        num_experts=16,
        top_k=4,
        expert_width=512,
        batch_size=64,
        sequence_length=256,
        validation_sequences=2048,
        default_steps=1000,
        learning_rate=5e-4,
    ),
    # The widths of Qwen3-30B-A3B, with 3 of its 48 layers.
    "large": Preset(
        layers=3,
        hidden=2048,
        heads=32,
        kv_heads=4,
        head_dim=128,
        num_experts=128,
        top_k=8,
        expert_width=768,
        batch_size=16,
        sequence_length=1024,
        validation_sequences=256,
        default_steps=500,
        learning_rate=2e-4,
    ),
}
