"""Run as `python torchtitan_trainer.py FOLDER FLAG...`: torchtitan 0.4's trainer, on two CPU ranks.

It trains a small Qwen3 without the flags and then with them, and leaves each run's losses in the folder.
The trainer expects an accelerator, so its memory statistics and its attention kernel are replaced.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

# Its other modules copy these two when they are imported.
utils.device_type, utils.device_module = "cpu", mock.Mock()
utils.device_module.configure_mock(
    **{
        "device_count.return_value": 1,
        "current_device.return_value": 0,
        "get_device_name.return_value": "cpu",
        "get_device_properties.return_value": SimpleNamespace(total_memory=2**30),
        "memory_stats.return_value": {},
    }
)

from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig  # noqa: E402
from torchtitan.components.data.sources import IndexedJsonlSource  # noqa: E402
from torchtitan.components.data.text_datasets import TextProcessor  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug  # noqa: E402


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, tokenizer_path):
        super().__init__()

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()

    def get_vocab_size(self):
        return 256


def causal_attention(q, k, v, *_, scale, **__):
    heads = (each.transpose(0, 1).float() for each in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=scale, enable_gqa=True
    )
    return out.transpose(0, 1).to(q.dtype)


def small():
    """torchtitan's own debug recipe, cut down, on our text."""
    config = qwen3_moe_debug(seq_len=16)
    del config.model.layers[1:]
    config.model.local_compile_regions = []
    routed = config.model.layers[0].feed_forward.routed_experts
    routed.w13.out_features = routed.w2.in_features = 32
    config.training.num_tokens_per_microbatch_per_dp_rank = 16
    config.tokenizer, config.hf_assets_path = Bytes.Config(), str(folder)
    source = IndexedJsonlSource.Config(patterns=(str(folder / "text.jsonl"),))
    text = SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=text)
    config.training.steps, config.training.disable_cuda_graphs, config.debug.seed = 4, True, 0
    config.training.mixed_precision_reduce = "bfloat16"  # The CPU has no bf16 GEMM with an fp32 result.
    return config


def train(rank, name, flags):
    dist.init_process_group("gloo", init_method=(folder / f"{name}.store").as_uri(), rank=rank, world_size=2)
    arguments = ["--module", "__main__", "--config", "small", "--output-dir", str(folder), *flags]
    trainer = ConfigLoader().load(arguments).build()
    (model,) = trainer.engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM.
    metrics = trainer.metrics_processor
    with mock.patch.object(metrics, "log", wraps=metrics.log) as log:
        trainer.train()
    trainer.close()
    report = {
        "steps": [[float(value) for value in call.args[1:4]] for call in log.call_args_list],
        "recipe": getattr(model.layers["0"].feed_forward.routed_experts, "recipe", None),
    }
    (folder / f"{name}{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["LOCAL_RANK"] = "0"
    attention.varlen_attn = causal_attention
    # Forked, as the imports take longer than the training.
    for run in [("stock", []), ("flagged", sys.argv[2:])]:
        torch.multiprocessing.start_processes(train, run, nprocs=2, daemon=True, start_method="fork")
