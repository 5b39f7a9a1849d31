"""What rounding for serving costs. In tests/: python -m support.served perplexity, or recovery."""

import argparse
import functools
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from narrowgauge.integrations.transformers import enable, export, load
from narrowgauge.train.settings import Flags
from narrowgauge.train.text import Text
from narrowgauge.train.trainer import Trainer
from support import checkpoints
from support.manual import ROOT

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PLAIN = {
    "mxfp4": lambda w: checkpoints.mxfp4("w", w, publisher="gpt-oss")[1],
    "nvfp4": lambda w: checkpoints.nvfp4("w", w, publisher="modelopt")[1],
}


@torch.no_grad()
def perplexity(options):
    """In float32, on transformers' eager experts, so that only the weights differ."""
    entries = map(json.loads, (ROOT / "examples" / "devils_dictionary.jsonl").read_text().splitlines())
    text = "\n".join(entry["prompt"] + entry["completion"] for entry in entries)
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    tokens, original = tokens[0, : options.tokens].view(-1, 512).to(DEVICE), load(options.model)
    judge = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, experts_implementation="eager", device_map=DEVICE
    )
    stacks = [name for name, weight in judge.named_parameters() if weight.dim() == 3]

    def report(label, source, decode):
        for name in stacks:
            judge.get_parameter(name).copy_(decode(source.get_parameter(name)))
        print(f"{label}: {judge(tokens, labels=tokens).loss.exp():.3f}", flush=True)

    report("original", original, lambda w: w)
    for format in ("fp8", *PLAIN):
        with tempfile.TemporaryDirectory() as folder:
            print(export(original, folder, format=format))
            report(f"{format}, exported", load(folder), lambda w: w.dequantize())
        if format in PLAIN:
            report(
                f"{format}, plain",
                original,
                lambda w, format=format: torch.stack([*map(PLAIN[format], w.float())]),
            )


def train(options, seed):
    """`narrowgauge train`'s model, batches and steps, in bf16. Each recipe branches off that run."""
    flags = Flags(preset=options.preset, recipe="bf16", steps=options.steps, seed=seed)
    settings = flags.with_defaults(on_gpu=DEVICE.type == "cuda")
    trainer, text, branches = Trainer(settings, DEVICE), Text([], settings.config), {}

    def loss_served_as(recipe):
        enable(trainer._model, recipe=recipe, exact=True)
        return trainer.validate(text.validation_batches())

    for step in range(settings.steps):
        if step in options.from_step:
            branches[step] = [(path, tensor.clone()) for path, tensor in trainer.state().items()]
        trainer.step(step, text.training_batch(seed, step))
    wide, *all_rounded = map(loss_served_as, ("bf16", *options.recipes))
    for first in options.from_step:
        for recipe, rounded in zip(options.recipes, all_rounded, strict=True):
            trainer = Trainer(settings, DEVICE)
            trainer.load_state(branches[first])
            enable(trainer._model, recipe=recipe)
            for step in range(first, settings.steps):
                trainer.step(step, text.training_batch(seed, step))
            trained = loss_served_as(recipe)
            recovered = (rounded - trained) / (rounded - wide)
            print(
                f"seed {seed}, {recipe} from step {first}: {trained:.4f}, against {rounded:.4f} rounded "
                f"afterwards and {wide:.4f} in bf16, so it recovers {recovered:.0%}",
                flush=True,
            )


def recovery(options):
    # One run leaves a GPU waiting for the host.
    with ProcessPoolExecutor(len(options.seeds), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(train, options), options.seeds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["perplexity", "recovery"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 512")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--from-step", nargs="+", type=int, default=[0], help="earlier steps are in bf16")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--recipes", nargs="+", default=["mxfp4", "nvfp4a16", "nvfp4"])
    given = parser.parse_args()
    {"perplexity": perplexity, "recovery": recovery}[given.what](given)
