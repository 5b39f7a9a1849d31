"""Two recipes for torchtitan 0.4's trainer: a small MoE in FP8, with its experts split over all the ranks.

    torchrun --nproc_per_node 2 -m torchtitan.train --module examples.torchtitan_moe --config qwen3

`--config gpt_oss` is the other. Both learn the bytes of devils_dictionary.jsonl, so nothing is downloaded.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.gpt_oss import gpt_oss_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

DATA = Path(__file__).with_name("devils_dictionary.jsonl")


def qwen3(seq_len: int = 512, parallelism: ParallelismConfig | None = None) -> Trainer.Config:
    """narrowgauge's experts behind torchtitan's all-to-all."""
    config = qwen3_moe_debug(seq_len, parallelism=parallelism or over_all_ranks())
    config.override.imports = ["narrowgauge.integrations.torchtitan.fp8"]
    return on_the_dictionary(config)


def gpt_oss(seq_len: int = 512, parallelism: ParallelismConfig | None = None) -> Trainer.Config:
    """narrowgauge's experts and its dispatch, in which tokens travel in FP8."""
    config = gpt_oss_debugmodel(seq_len, parallelism=parallelism or over_all_ranks())
    config.override.imports = [("narrowgauge.integrations.torchtitan.fp8", {"dispatch": "narrow"})]
    return on_the_dictionary(config)


def over_all_ranks() -> ParallelismConfig:
    return ParallelismConfig(expert_parallel_degree=int(os.environ["WORLD_SIZE"]))


def on_the_dictionary(config: Trainer.Config) -> Trainer.Config:
    text = TextProcessor.Config(text_fn=lambda entry: f"{entry['prompt']}{entry['completion']}\n")
    entries = SingleDatasetConfig(source=IndexedJsonlSource.Config(patterns=(str(DATA),)), processor=text)
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=entries)
    config.tokenizer, config.hf_assets_path = Bytes.Config(), str(DATA.parent)
    config.training.steps, config.training.disable_cuda_graphs, config.debug.seed = 30, True, 0
    return config


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, tokenizer_path: str) -> None:
        super().__init__()

    def encode(self, text: str, **_: bool) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256
