"""Short runs of transformers' Trainer, and of TRL's, on a tiny model."""

import contextlib
import os
import zlib
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

from narrowgauge.integrations.frozen import is_frozen
from narrowgauge.integrations.transformers import enable
from support import tiny_models
from support.workers import sharing

STEPS = 4
SENTENCES = [f"{count} and {count} make {2 * count}{'!' * (count % 3)}" for count in range(10, 26)]


def on_ranks(test):
    """For tests that take the `trainer_ranks` fixture."""
    test = sharing("trainer", part=zlib.crc32(test.__name__.encode()) % 4)(test)
    return (pytest.mark.nccl if torch.cuda.is_available() else pytest.mark.long)(test)


@contextlib.contextmanager
def as_under_torchrun():
    """Also with FSDP on the CPU. accelerate turns it on only for accelerators, though it needs none."""
    initialize = AcceleratorState.__init__

    def turning_on(state, *args, fsdp_plugin=None, **options):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin

    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = {"RANK": rank, "LOCAL_RANK": 0 if torch.cuda.is_available() else rank}
    own |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in own.items()}),
        mock.patch.object(AcceleratorState, "__init__", turning_on),
    ):
        yield


def model(frozen=None, *, adapted=True, stock=False):
    """With `stock`, transformers' own experts on the values that ours would hold."""
    ours, theirs = tiny_models.build(), tiny_models.build()
    enable(ours, recipe="bf16", frozen=frozen)
    for name, weight in ours.named_parameters():
        if is_frozen(weight):
            theirs.get_parameter(name).data.copy_(weight.dequantize())
    base = theirs if stock else ours
    return peft.get_peft_model(base, lora()) if adapted else base


def lora():
    torch.manual_seed(1)
    return tiny_models.lora(task_type="CAUSAL_LM", target_modules=["q_proj"])


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {"max_steps": STEPS, "learning_rate": 0.01, "per_device_train_batch_size": 4, "bf16": False}
    defaults |= {"logging_steps": 1, "save_steps": STEPS // 2, "report_to": "none", "disable_tqdm": True}
    defaults |= {"use_cpu": not torch.cuda.is_available(), "dataloader_pin_memory": False}
    return kind(str(folder), **defaults | options)


def trainer(model, args, **options):
    rows = [[*sentence.encode()][:17] for sentence in SENTENCES]
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model, args, train_dataset=data, **options)


def trl_trainer(method, model, folder, **options):
    """If the model has no adapter, TRL calls get_peft_model, and nobody calls `enable` after it."""
    reason = "needs TRL and datasets, which the finetune extra has"
    trl, datasets = (pytest.importorskip(name, reason=reason) for name in ("trl", "datasets"))
    rows = {
        "SFT": [{"text": sentence} for sentence in SENTENCES * 2],
        "DPO": [{"prompt": each[:9], "chosen": each[9:], "rejected": " are odd"} for each in SENTENCES],
    }
    return getattr(trl, f"{method}Trainer")(
        model,
        args=arguments(folder, getattr(trl, f"{method}Config"), **options),
        train_dataset=datasets.Dataset.from_list(rows[method]),
        processing_class=tiny_models.tokenizer(),
        peft_config=None if isinstance(model, peft.PeftModel) else lora(),
    )


def losses(trainer, resume=None):
    """Of each step. A resumed run's begin with those that were saved."""
    trainer.train(resume_from_checkpoint=resume and f"{resume}/checkpoint-{STEPS // 2}")
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
