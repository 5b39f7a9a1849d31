"""What Megatron Core needs and a machine may lack. Each patch lasts, so only ranks of their own take them."""

import contextlib
import functools
import multiprocessing.queues
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.nn import functional as differentiable


def cuda():
    """Without a GPU, "cuda" means the CPU, and streams and events do nothing."""
    if torch.cuda.is_available():
        return
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(_on_the_cpu, getattr(torch, name)))
    stream, type_of = mock.Mock(), torch.Tensor.type
    torch.cuda.current_device = lambda: "cpu"
    # Dynamo has a rule for each of these functions, so no two may be one object.
    torch.cuda.Stream = lambda *_, **__: stream
    torch.cuda.current_stream = lambda *_, **__: stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.set_device = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.Tensor.cuda = lambda x, *_, **__: x
    torch.Tensor.type = lambda x, *to: type_of(x, *to) if to else type_of(x).replace(".", ".cuda.")

    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    # 0.21 keys this cache by a CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: (self.get_emb(length, offset), 1.0)
    token_dispatcher.maybe_move_tensor_to_cpu = _to_the_host
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _on_the_cpu(create, *args, **keywords):
    return create(*args, **keywords | ({"device": "cpu"} if keywords.get("device") == "cuda" else {}))


def _to_the_host(x, as_numpy=False, **_):
    return x.numpy() if as_numpy and torch.is_tensor(x) else x


def checkpoint_writers():
    """In 0.16, saving forks writers, and starts a queue's server that would outlive a killed rank."""
    multiprocessing.current_process().daemon = False
    with contextlib.suppress(ImportError):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._results_queue = _Results(ctx=multiprocessing.get_context("fork"))


class _Results(multiprocessing.queues.Queue):
    def get_nowait(self):
        """Unlike that server's, this queue's `put` returns before the item can be got."""
        return self.get(timeout=60)


def router_gemm():
    """Without Transformer Engine, the router of 0.16 reads a name that it has not defined."""
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


def adam_steps():
    """With torch's Adam, loading gives all parameters one step count, on which 0.16 may fail."""
    from megatron.core.optimizer import distrib_optimizer

    restore = distrib_optimizer.DistributedOptimizer._set_main_param_and_optimizer_states

    def restore_but_for_the_step(self, parameter, tensors):
        group, index = self.model_param_group_index_map[parameter]
        state = self.optimizer.state[self.optimizer.param_groups[group]["params"][index]]
        state["step"] = state["step"].clone()
        restore(self, parameter, tensors | {"step": state["step"]})

    if not distrib_optimizer.HAVE_APEX_OR_TE:
        distrib_optimizer.DistributedOptimizer._set_main_param_and_optimizer_states = restore_but_for_the_step


def deep_ep():
    """Without DeepEP, its two calls are an all-gather and an all-reduce."""
    from megatron.core.transformer.moe import token_dispatcher

    if token_dispatcher.fused_dispatch is None:
        token_dispatcher.fused_dispatch, token_dispatcher.fused_combine = _dispatch, _combine
        token_dispatcher.set_deepep_num_sms = lambda _: None


def _dispatch(x, ids, probs, experts, group, **_):
    x, ids, probs = (_gather(each, group) for each in (x, ids, probs))
    local = experts // group.size()
    ids = torch.where(ids // local == group.rank(), ids % local, -1)
    arrives = (ids >= 0).any(1)
    return x[arrives], ids[arrives], probs[arrives], ids[ids >= 0].bincount(minlength=local).cpu(), arrives


def _combine(y, group, arrived, **_):
    spread = y.new_zeros(len(arrived), y.shape[1]).index_put((arrived,), y)
    return differentiable.all_reduce(spread, group=group).chunk(group.size())[group.rank()], None


def _gather(x, group):
    parts = [x if rank == group.rank() else torch.zeros_like(x) for rank in range(group.size())]
    return differentiable.all_reduce(torch.cat(parts), dist.ReduceOp.SUM, group)


class GroupedLinear(torch.nn.Module):
    """Transformer Engine's parameters, for one rank's whole experts."""

    def __init__(self, num_gemms, inputs, outputs, *, config, init_method, bias, skip_bias_add, **_):
        super().__init__()
        self.num_gemms, self.has_bias, self.returns_bias = num_gemms, bias, bias and skip_bias_add
        like = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}
        for i in range(num_gemms):
            setattr(self, f"weight{i}", torch.nn.Parameter(init_method(torch.empty(outputs, inputs, **like))))
            empty = torch.empty(0, **like)
            setattr(self, f"bias{i}", torch.nn.Parameter(torch.zeros(outputs, **like)) if bias else empty)
        for parameter in self.parameters():
            parameter.allreduce = config.expert_model_parallel_size == 1

    def forward(self, x, counts):
        biases = [getattr(self, f"bias{i}") for i in range(self.num_gemms)]
        parts = [part @ getattr(self, f"weight{i}").T for i, part in enumerate(x.split(counts))]
        if self.has_bias and not self.returns_bias:
            parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
        return torch.cat(parts), biases if self.returns_bias else None


def grouped_linears():
    """The classes of TEGroupedMLP's two layers."""
    from megatron.core.extensions import transformer_engine as te

    if not te.HAVE_TE:
        te.TEColumnParallelGroupedLinear = te.TERowParallelGroupedLinear = GroupedLinear
    return te.TEColumnParallelGroupedLinear, te.TERowParallelGroupedLinear
