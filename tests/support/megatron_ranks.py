"""A tiny GPT in Megatron Core's own wrappers, schedules and optimizers. Import it only on ranks."""

import contextlib
import functools
import logging
import warnings
from unittest import mock

import torch
import torch.nn.functional as F

from support import megatron_stand_ins as stand_ins

# It warns of every optional package that it lacks.
with warnings.catch_warnings(action="ignore"):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.mlp import MLPSubmodules
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module

from narrowgauge.integrations.megatron import experts, with_experts

stand_ins.cuda()
stand_ins.checkpoint_writers()
stand_ins.deep_ep()
stand_ins.adam_steps()
stand_ins.router_gemm()
logging.getLogger("megatron").setLevel(logging.ERROR)
# Megatron compiles its small functions, which would take most of the tests' time.
torch.compiler.set_stance("force_eager")

VOCABULARY, LENGTH, BATCH = 32, 16, 4
DEVICE = torch.cuda.current_device()
_SIZES = [
    f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")
]


def configured(**settings):
    defaults = {
        "num_layers": 1,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "num_moe_experts": 4,
        "moe_ffn_hidden_size": 32,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.1,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "pipeline_dtype": torch.bfloat16,
        "finalize_model_grads_func": finalize_model_grads,
    }
    return TransformerConfig(**defaults | settings)


@functools.lru_cache(maxsize=1)
def _make_groups(**sizes):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)


def forget_groups():
    _make_groups.cache_clear()
    parallel_state.destroy_model_parallel()


def groups():
    return ProcessGroupCollection.use_mpu_process_groups()


def _start(config, seed=0):
    _make_groups(**{name: getattr(config, name) for name in _SIZES})
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)


def layer_spec(grouped=False):
    if not grouped:
        return get_moe_module_spec(use_te=False, num_experts=4, moe_grouped_gemm=False)
    fc1, fc2 = stand_ins.grouped_linears()
    stock = ModuleSpec(TEGroupedMLP, submodules=MLPSubmodules(linear_fc1=fc1, linear_fc2=fc2))
    return ModuleSpec(MoELayer, submodules=MoESubmodules(experts=stock))


def experts_of(spec):
    """What builds the experts of an MoE layer's spec."""
    experts = (spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]).experts
    return functools.partial(build_module, experts) if isinstance(experts, ModuleSpec) else experts


def _converted(spec, config, recipe):
    return spec if recipe == "stock" else with_experts(spec, config, recipe=recipe)


def build_layer(config, recipe, grouped=False):
    _start(config)
    spec = _converted(layer_spec(grouped), config, recipe)
    layer = build_module(spec, config=config) if isinstance(spec, ModuleSpec) else spec(config=config)
    layer.set_layer_number(1)
    return layer.cuda()


@contextlib.contextmanager
def watching():
    """Yields a mock that has the calls of `sorted_experts`."""
    with mock.patch.object(experts, "sorted_experts", wraps=experts.sorted_experts) as watched:
        yield watched


class Run:
    def __init__(self, config, recipe, *, seed=0, grouped=False, **sharing):
        _start(config, seed)
        block = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
        if grouped:
            block.layer_specs[-1].submodules.mlp = layer_spec(grouped)
        model = GPTModel(
            config,
            _converted(block, config, recipe),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="none",
        )
        sharing = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharing)
        self.model = DistributedDataParallel(config, sharing, Float16Module(config, model.cuda()))
        if sharing.overlap_grad_reduce:
            config.no_sync_func = self.model.no_sync
        is_distributed = sharing.use_distributed_optimizer
        settings = OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=is_distributed)
        self.optimizer, self.steps = get_megatron_optimizer(settings, [self.model]), 0

    def backward(self, micro_batches=1):
        """This rank's loss, which is 0 on all stages but the last."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=_batches(self.steps),
            model=self.model,
            num_microbatches=micro_batches,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        return float(sum(losses)) / micro_batches

    def step(self):
        loss = self.backward()
        self.optimizer.step()
        self.steps += 1
        return loss

    def gradients(self):
        return {name: each.main_grad.clone() for name, each in self.model.named_parameters()}

    def weights(self):
        """This rank's experts', by their numbers in the whole model."""
        layer = self.model.module.module.decoder.layers[-1].mlp
        return {
            (number, name): each.detach().float()
            for number, expert in zip(layer.local_expert_indices, layer.experts.local_experts, strict=True)
            for name, each in expert.named_parameters()
        }

    def save(self, folder, sharding):
        dist_checkpointing.save(self._state(sharding, is_loading=False), folder)

    def load(self, folder, sharding):
        state = dist_checkpointing.load(self._state(sharding, is_loading=True), folder, strict="raise_all")
        self.model.module.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]

    def _state(self, sharding, is_loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        about = {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True}
        model = self.model.module.sharded_state_dict(metadata=about | {"dp_cp_group": group})
        optimizer = self.optimizer.sharded_state_dict({"model": model}, is_loading=is_loading, metadata=about)
        return {"model": model, "optimizer": optimizer, "steps": self.steps}


def _batches(step):
    """Each token is one of the four after the one before it."""
    generator = torch.Generator().manual_seed(1000 * step + parallel_state.get_data_parallel_rank())
    while True:
        strides = torch.randint(1, 5, (BATCH, LENGTH + 1), generator=generator)
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
        yield ((starts + strides.cumsum(1)) % VOCABULARY).to(DEVICE)


def _forward_step(data, model):
    tokens = next(data)
    output = model(tokens[:, :-1], None, None, labels=tokens[:, 1:])
    return output, lambda losses: (losses.mean(), losses.mean().detach())
