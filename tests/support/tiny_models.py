"""Tiny MoE models of transformers, their adapters and a tokenizer, made without a download."""

import peft
import tokenizers
import torch
import transformers

HIDDEN, WIDTH, EXPERTS = 64, 32, 4
SIZES = {"vocab_size": 264, "hidden_size": HIDDEN, "num_hidden_layers": 1, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 256, "eos_token_id": 257, "bos_token_id": None}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH},
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH},
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH, "intermediate_size_mlp": WIDTH},
    "nemotron_h": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "moe_shared_expert_intermediate_size": WIDTH,
        "layers_block_type": ["moe"],
    },
}


def build(family="qwen3_moe", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | sizes)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def lora(**options):
    stacks = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
    return peft.LoraConfig(**{"r": 3, "target_modules": [], "target_parameters": stacks} | options)


def tokenizer():
    """A token for each byte."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<end>"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    turns = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}<end>{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=turns + "{% if add_generation_prompt %}assistant:{% endif %}",
    )


def save(folder):
    """As a bf16 model on the hub."""
    build().bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
