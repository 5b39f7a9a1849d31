"""Run as `python torchtitan_trainer.py FOLDER`: torchtitan 0.4's trainer, on CPU ranks.

FOLDER/runs.json has the fields of each `Run`, by name. Each trains a recipe of examples/torchtitan_moe.py,
cut down, and leaves a report in NAME.pt. The trainer expects an accelerator, so its memory statistics and its
attention kernel are replaced.
"""

import contextlib
import gc
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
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
sys.path[:0] = map(str, Path(__file__).parents[1:3])

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.models.gpt_oss import flavors as gpt_oss  # noqa: E402
from torchtitan.models.qwen3 import flavors as qwen3  # noqa: E402

from examples import torchtitan_moe  # noqa: E402
from narrowgauge.integrations.torchtitan import layer  # noqa: E402
from narrowgauge.moe import api  # noqa: E402
from support import gloo  # noqa: E402

# On 64 tokens a rank, steps are so noisy that gpt-oss strays 0.8% from the stock loss even in bf16.
TOKENS, VOCABULARY = 256, 256


@dataclass
class Run:
    ranks: int
    model: str
    steps: int  # where it stops, in a schedule of 30
    parallelism: dict | None = None  # or else the example's
    flags: list | None = None  # in place of the example's override
    saves_at: int | None = None
    resumes: str | None = None  # a checkpoint, in the folder
    is_lopsided: bool = False  # gpt-oss's router chooses only the first half of the experts


def causal_attention(q, k, v, *_, scale, **__):
    q, k, v = (each.transpose(0, 1).float() for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(k), dim=0) for each in (k, v))
    scores = (q @ k.mT * scale).masked_fill(~torch.ones(q.shape[1], k.shape[1]).tril().bool(), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).bfloat16(), scores.logsumexp(-1)


def with_sizes(module, name, **sizes):
    build = getattr(module, name)
    setattr(module, name, lambda **given: build(**given | sizes))


def shun_the_second_half(bias):
    whole = torch.tensor([0.0, -30.0]).repeat_interleave(len(bias) // 2)
    bias.detach().copy_(distribute_tensor(whole, bias.device_mesh, bias.placements))


def small():
    """The config that the flags name."""
    parallelism = None if run.parallelism is None else ParallelismConfig(**run.parallelism)
    config = getattr(torchtitan_moe, run.model)(TOKENS, parallelism)
    model = config.model
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    config.loss.loss_fn.global_vocab_size, config.loss.num_chunks = VOCABULARY, 1
    model.local_compile_regions = []
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.training.mixed_precision_reduce = "bfloat16"  # The CPU has no bf16 GEMM with an fp32 result.
    if run.is_lopsided:
        gate = model.layers[0].feed_forward.router.gate
        gate.param_init = gate.param_init | {"bias": shun_the_second_half}
    if run.flags is not None:
        config.override.imports = []
    if run.saves_at or run.resumes:
        source = run.resumes and str(folder / run.resumes)
        config.checkpointer = CheckpointManager.Config(
            interval=run.saves_at or 30,
            initial_load_path=source,
            initial_load_model_only=False,
            load_only=not run.saves_at,
            keep_latest_k=0,
        )
    return config


@contextlib.contextmanager
def counting_calls():
    """How often each of our entries ran, and whether any call held on to a cast of its weights."""
    calls = Counter()

    def watch(module, name, describe):
        function = getattr(module, name)

        def watched(*arguments, **options):
            calls.update(describe(*arguments, **options))
            return function(*arguments, **options)

        return mock.patch.object(module, name, watched)

    with (
        watch(layer, "sorted_experts", lambda *_, recipe, **__: [f"{recipe} sorted"]),
        watch(
            layer, "experts", lambda *_, recipe, group, **__: [f"{recipe} {'narrow' if group else 'local'}"]
        ),
        watch(api, "expert_mlp", lambda _, options: ["keeps casts"] * options.keeps_down_cast),
    ):
        yield calls


def train(name):
    _clear_sharding_prop_cache()  # It would hand out the last trainer's meshes.
    flags = ["--module", "__main__", "--config", "small", "--output-dir", str(folder / name)]
    trainer = ConfigLoader().load([*flags, *(run.flags or [])]).build()
    engine, report = trainer.engine, {}
    (model,) = engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM.

    def gathered(part):
        return {key: part(weight).full_tensor().detach().clone() for key, weight in model.named_parameters()}

    def optim_step(step=engine.optim_step):
        if "gradients" not in report:
            report["gradients"], report["loaded"] = gathered(lambda w: w.grad), gathered(lambda w: w)
        if engine.num_completed_steps == run.saves_at:
            report["saved"] = gathered(lambda w: w)
        return step()

    engine.optim_step = optim_step
    trainer.should_continue_training = lambda: engine.num_completed_steps < run.steps
    metrics = trainer.metrics_processor
    with mock.patch.object(metrics, "log", wraps=metrics.log) as log, counting_calls() as calls:
        trainer.train()
    trainer.close()
    # Each step's mean loss, greatest loss and gradient norm.
    steps = {call.args[0]: [float(value) for value in call.args[1:4]] for call in log.call_args_list}
    return report | {"steps": steps, "calls": dict(calls)}


def serve(rank, ranks):
    global run
    os.environ |= {"LOCAL_RANK": "0", "WORLD_SIZE": str(ranks)}
    gloo.share_one_device()
    dist.init_process_group(
        "gloo", init_method=(folder / f"{ranks}.store").as_uri(), rank=rank, world_size=ranks
    )
    for name, run in runs.items():
        if run.ranks == ranks:
            report = train(name)
            if rank == 0:
                torch.save(report, folder / f"{name}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    runs = {name: Run(**each) for name, each in json.loads((folder / "runs.json").read_text()).items()}
    attention.varlen_attn = lambda *arguments, **options: causal_attention(*arguments, **options)[0]
    attention.varlen_attn_with_lse, dist.all_to_all = causal_attention, gloo.all_to_all
    heads, experts = {"n_heads": 2, "n_kv_heads": 2}, {"n_layers": 1, "num_experts": 8, "top_k": 2}
    with_sizes(qwen3, "_build_qwen3_moe_layers", **heads, **experts, moe_hidden_dim=64)
    with_sizes(gpt_oss, "_build_gptoss_layers", **experts, hidden_dim=64)
    with_sizes(gpt_oss, "_make_gptoss_attn_config", **heads)
    # The trainer ends with a pause, and collects garbage, which would walk and so copy all that was forked.
    sys.modules["torchtitan.trainer"].time = SimpleNamespace(**vars(sys.modules["time"]) | {"sleep": float})
    gc.freeze()
    # Forked, as the imports take longer than the training.
    for ranks in sorted({each.ranks for each in runs.values()}):
        torch.multiprocessing.start_processes(serve, (ranks,), nprocs=ranks, daemon=True, start_method="fork")
