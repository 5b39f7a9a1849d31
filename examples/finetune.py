"""Train a LoRA adapter on an MoE model's experts and attention, with TRL. See docs/finetuning.md."""

import argparse
import io
import json
import sys
import textwrap
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

from narrowgauge.integrations.transformers import enable, load

KINDS = (["messages"], ["prompt", "completion"], ["text"])


def parse_arguments(words):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("data", type=Path, help="JSON Lines with messages, prompt and completion, or text; or a text file")
    add("--out", default="runs/adapter", help="the adapter's folder (default: %(default)s)")
    add("--frozen", choices=["fp8", "mxfp4", "nvfp4"], help="narrow a bf16 model's experts while loading")
    add("--stock", action="store_true", help="to compare: stock PEFT on wide weights, whatever --frozen says")
    add("--expert-parallel", type=int, help="under torchrun: split the experts over so many ranks")
    add("--rank", type=int, default=8, help="default: %(default)s")
    add("--lr", type=float, default=3e-4, help="default: %(default)s")
    add("--epochs", type=float, default=1.0, help="default: %(default)s")
    add("--batch-size", type=int, default=16, help="default: %(default)s")
    add("--max-length", type=int, default=1024, help="in tokens (default: %(default)s)")
    arguments = parser.parse_args(words)
    if arguments.stock and arguments.expert_parallel:
        parser.error("--stock takes no --expert-parallel")
    return arguments


def read_records(file, piece_length):
    """Those of JSON Lines or an array. Other text is cut between words, into pieces of so many characters."""
    if file.suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise ValueError("a table must be saved as JSON Lines, as by the datasets library's to_json")
    content = file.read_bytes()
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    if file.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not text.lstrip().startswith('{"'):
        keeping = {"expand_tabs": False, "replace_whitespace": False, "break_on_hyphens": False}
        return [{"text": piece} for piece in textwrap.wrap(text, piece_length, **keeping)]
    if text.lstrip().startswith("["):
        given = {f"record {number}": each for number, each in enumerate(json.loads(text), 1)}
    else:
        lines = {f"line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        given = {place: parse_line(line, place) for place, line in lines.items()}
    records = []
    for place, each in given.items():
        records.append(as_record(each, place, records[:1]))
    return records


def parse_line(line, place):
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place} must be one whole JSON object; got {line[:40]!r}: {error.msg}") from None


def as_record(given, place, earlier):
    """TRL takes the kind of a whole data set from its first record, and fails obscurely on any other."""
    keys = next((keys for keys in KINDS if isinstance(given, dict) and given.keys() >= {*keys}), None)
    if keys is None:
        raise ValueError(f'{place} must be an object with "messages", "prompt" and "completion", or "text"')
    is_chat = keys != ["text"] and (keys == ["messages"] or isinstance(given["prompt"], list))
    for key in keys:
        if not (is_conversation(given[key]) if is_chat else isinstance(given[key], str)):
            wanted = 'a list of objects with "role" and "content"' if is_chat else "a string"
            raise ValueError(f'{place} must have {wanted} as its "{key}"')
    if earlier and type(earlier[0].get(keys[0])) is not type(given[keys[0]]):
        raise ValueError(f"{place} must be of the same kind as the first record")
    return {key: given[key] for key in keys} | ({"tools": given.get("tools")} if is_chat else {})


def is_conversation(turns):
    if not (isinstance(turns, list) and turns):
        return False
    return all(
        isinstance(turn, dict) and "role" in turn and {"content", "tool_calls"} & {*turn} for turn in turns
    )


def read_data(arguments):
    """A tenth of the records is held out."""
    try:
        records = read_records(arguments.data, 2 * arguments.max_length)
        if len(records) < 2:
            raise ValueError(f"one record must be held out, and it has only {len(records)}")
        print(f"{len(records)} records of {' and '.join(key for key in records[0] if key != 'tools')}")
        return Dataset.from_list(records).train_test_split(test_size=0.1, seed=0)
    except UnicodeError as error:
        sys.exit(f"error: {str(arguments.data)!r} must be text in UTF-8: {error}")
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"error: cannot use {str(arguments.data)!r}: {error}")


def attention_layers(model):
    """Families name them differently. Their own kinds of Linear, such as a grouped one, do not suit PEFT."""
    holders = tuple(
        f"{name}."
        for name, each in model.named_modules()
        if name.endswith("attn") or type(each).__name__.endswith("Attention")
    )
    return [
        name
        for name, each in model.named_modules()
        if name.startswith(holders)
        and isinstance(each, torch.nn.Linear)
        and not type(each).__module__.startswith("transformers.")
    ]


def expert_weights(model):
    names = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    return sorted({"experts." + name.rpartition(".")[2] for name in names})


def main(words=None):
    arguments = parse_arguments(words)
    data = read_data(arguments)
    # So that a bad folder fails before the training does its work.
    Path(arguments.out).mkdir(parents=True, exist_ok=True)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # On many CPUs, torch multiplies bfloat16 many times slower than float32.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if arguments.stock:
        # The class that `load` takes, so that the adapter's names are the same.
        kind = getattr(transformers, AutoConfig.from_pretrained(arguments.model).architectures[0])
        model = kind.from_pretrained(arguments.model, dtype=dtype, device_map=device)
    else:
        where = {"expert_parallel": ranks} if (ranks := arguments.expert_parallel) else {"device_map": device}
        model = load(arguments.model, frozen=arguments.frozen, dtype=dtype, **where)

    set_seed(0)
    model = get_peft_model(
        model,
        LoraConfig(
            task_type="CAUSAL_LM",
            r=arguments.rank,
            lora_alpha=2 * arguments.rank,
            target_modules=attention_layers(model),
            target_parameters=expert_weights(model),
        ),
    )
    if not arguments.stock:
        print(enable(model))

    trainer = SFTTrainer(
        model,
        SFTConfig(
            arguments.out,
            learning_rate=arguments.lr,
            num_train_epochs=arguments.epochs,
            per_device_train_batch_size=arguments.batch_size,
            per_device_eval_batch_size=arguments.batch_size,
            max_length=arguments.max_length,
            gradient_checkpointing=device == "cuda",
            bf16=device == "cuda",
            use_cpu=device == "cpu",
            fsdp=True if arguments.expert_parallel else None,
            logging_steps=5,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=AutoTokenizer.from_pretrained(arguments.model),
    )
    if full := sum(len(tokens) == arguments.max_length for tokens in trainer.train_dataset["input_ids"]):
        print(f"warning: {full} records reach --max-length, and lose whatever follows")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    after = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.4f} before, {after:.4f} after. The adapter is in {arguments.out}")


if __name__ == "__main__":
    main()
