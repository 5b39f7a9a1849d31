"""Train a small MoE language model on the bytes of a file, in Megatron Core with narrowgauge's experts.

torchrun --nproc-per-node 2 examples/pretrain_megatron.py examples/devils_dictionary.jsonl --expert-parallel 2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from narrowgauge.integrations.megatron import with_experts

MICRO_BATCHES = 2
# Without Transformer Engine, Megatron Core 0.16's router reads this name and never defines it.
vars(moe_utils).setdefault("te_general_gemm", None)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="any file")
    parser.add_argument("--recipe", default="fp8", help="narrowgauge's recipe, or \"stock\" for Megatron's")
    parser.add_argument("--expert-parallel", type=int, default=1)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--length", type=int, default=512, help="of a sequence, in bytes")
    parser.add_argument("--batch-size", type=int, default=8, help="of one micro-batch on one rank")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--load", type=Path, help="start from these weights, whoever's experts saved them")
    parser.add_argument("--save", type=Path, help="a new folder for the weights")
    options = parser.parse_args(arguments)
    if not options.data.is_file() or options.data.stat().st_size <= options.length:
        parser.error(f"{options.data} must be a file of more than {options.length} bytes")
    if options.save and options.save.exists():
        parser.error(f"--save must be a new folder; {options.save} exists")
    return options


def build(options):
    config = TransformerConfig(
        num_layers=options.layers,
        hidden_size=options.hidden,
        num_attention_heads=4,
        num_moe_experts=options.experts,
        moe_ffn_hidden_size=options.hidden // 2,
        moe_aux_loss_coeff=0.01,
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=options.expert_parallel,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        normalization="RMSNorm",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = get_gpt_layer_local_spec(num_experts=options.experts, normalization="RMSNorm")
    if options.recipe != "stock":
        spec = with_experts(spec, config, recipe=options.recipe)  # The only line that is narrowgauge's.
    model = GPTModel(config, spec, 256, options.length, position_embedding_type="rope")
    return Float16Module(config, model.cuda())


def batches(options):
    text = torch.frombuffer(bytearray(options.data.read_bytes()), dtype=torch.uint8)
    windows, generator = text.unfold(0, options.length + 1, 1), torch.Generator().manual_seed(dist.get_rank())
    while True:
        yield windows[torch.randint(len(windows), (options.batch_size,), generator=generator)].cuda().long()


def forward_step(data, model):
    tokens = next(data)
    losses = model(tokens[:, :-1], None, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), losses.mean().detach())


def train(options):
    """On ranks that have joined torch.distributed. Returns each step's loss."""
    parallel_state.initialize_model_parallel(expert_model_parallel_size=options.expert_parallel)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    model = build(options)
    if options.load:
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(options.load)))
    sharing = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    model = DistributedDataParallel(model.config, sharing, model)
    settings = OptimizerConfig(lr=options.lr, bf16=True, use_distributed_optimizer=True)
    optimizer, data, losses = get_megatron_optimizer(settings, [model]), batches(options), []

    for step in range(1, options.steps + 1):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        own = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=data,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=options.length,
            micro_batch_size=options.batch_size,
        )
        optimizer.step()
        dist.all_reduce(total := torch.stack(own).mean())
        losses.append(total.item() / dist.get_world_size())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}")

    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(model.module.sharded_state_dict(), str(options.save))
    parallel_state.destroy_model_parallel()
    return losses


if __name__ == "__main__":
    given = parse(None)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train(given)
    dist.destroy_process_group()
