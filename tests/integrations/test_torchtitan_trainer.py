"""torchtitan 0.4's own trainer on 2 and 4 CPU ranks, with the recipes of examples/torchtitan_moe.py.

With NARROWGAUGE_EVERY_RUN=1, each test takes every layout, recipe and dispatch. `-s` shows the figures.
"""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("torchtitan", reason="needs torchtitan")

IS_0_3 = importlib.metadata.version("torchtitan").startswith("0.3.")
pytestmark = [
    pytest.mark.skipif(IS_0_3, reason="torchtitan 0.3's trainer needs a newer torch than its stack has"),
    pytest.mark.xdist_group("torchtitan_trainer"),
    pytest.mark.long,
]

ROOT = Path(__file__).parents[2]
STEPS, SAVED = 30, 28
# Norm of the difference from stock, which rounds to bf16 itself, over the norm.
TOLERANCES = {"bf16": 0.015, "fp8": 0.09}


def layout(model, ranks, ep, tp=1, **others):
    """FSDP takes the ranks that are left."""
    degrees = {"expert_parallel_degree": ep, "tensor_parallel_degree": tp, **others}
    return {"model": model, "ranks": ranks, "parallelism": degrees}


LAYOUTS = {
    "qwen3-fsdp2": layout("qwen3", 2, ep=1),
    "qwen3-ep2": layout("qwen3", 2, ep=2),
    "qwen3-ep2-tp2-no_sp": layout("qwen3", 2, ep=2, tp=2, enable_sequence_parallel=False),
    "qwen3-ep4": layout("qwen3", 4, ep=4),
    "qwen3-ep4-tp2": layout("qwen3", 4, ep=4, tp=2),
    "gpt_oss-fsdp2": layout("gpt_oss", 2, ep=1),
    "gpt_oss-ep2": layout("gpt_oss", 2, ep=2),
    "gpt_oss-ep2-lopsided": layout("gpt_oss", 2, ep=2) | {"is_lopsided": True},
    "gpt_oss-ep2-fsdp2": layout("gpt_oss", 4, ep=2),
    "gpt_oss-ep2-replicas2": layout("gpt_oss", 4, ep=2, data_parallel_replicate_degree=2),
}
# A case is a layout and a variant: a recipe, and the path that the layer must take.
MOVED = [("qwen3-ep2", "fp8 sorted"), ("gpt_oss-ep2-fsdp2", "fp8 narrow")]
FOLLOWED = [*MOVED, ("qwen3-ep2", "fp8 narrow")]
STARTED = [
    *FOLLOWED,
    *(("qwen3-ep2", "bf16 sorted"), ("qwen3-ep4-tp2", "bf16 narrow"), ("gpt_oss-ep2-fsdp2", "bf16 sorted")),
    *(("gpt_oss-ep2-lopsided", "bf16 sorted"), ("gpt_oss-ep2-lopsided", "bf16 narrow")),
]
if os.environ.get("NARROWGAUGE_EVERY_RUN"):
    MOVED = FOLLOWED = STARTED = [
        (name, f"{recipe} {path}")
        for name, each in LAYOUTS.items()
        for recipe in TOLERANCES
        for path in (["sorted", "narrow"] if each["parallelism"]["expert_parallel_degree"] > 1 else ["local"])
    ]


def flags(variant):
    if variant == "stock":
        return []
    recipe, path = variant.split()
    options = '={"dispatch": "narrow"}' if path == "narrow" else ""
    return ["--override", f"narrowgauge.integrations.torchtitan.{recipe}{options}"]


def documented_commands():
    """The trainer's arguments, in each of the manual's commands for 0.4."""
    blocks = [
        each.split("```")[0] for each in (ROOT / "docs" / "torchtitan.md").read_text().split("```sh")[1:]
    ]
    commands = [shlex.split(each.replace("\\\n", "").split("torchtitan.train")[1]) for each in blocks]
    return [each for each in commands if "--override.imports" not in each]


def all_runs():
    """In order, since some load what others saved."""
    runs = {}
    for cases, length in [(STARTED, {"steps": 1}), (FOLLOWED, {"steps": STEPS, "saves_at": SAVED})]:
        for name, variant in cases:
            runs |= {
                f"{name} {each}": LAYOUTS[name] | length | {"flags": flags(each)}
                for each in ("stock", variant)
            }
    for name, variant in MOVED:
        for source, target in [("stock", variant), (variant, "stock")]:
            resumes = {"resumes": f"{name} {source}/checkpoint/step-{SAVED}", "steps": STEPS}
            runs[f"{name} {target} from {source}"] = LAYOUTS[name] | resumes | {"flags": flags(target)}
    plain, narrow, _ = documented_commands()
    return runs | {
        "unflagged": LAYOUTS["qwen3-fsdp2"] | {"steps": 4, "flags": []},
        "flagged": LAYOUTS["qwen3-fsdp2"] | {"steps": 4, "flags": plain[4:]},
        "flagged narrow": LAYOUTS["qwen3-ep2"] | {"steps": 1, "flags": narrow[4:]},
        **{f"example {model}": {"model": model, "ranks": 2, "steps": 2} for model in ("qwen3", "gpt_oss")},
    }


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Loads a run's report, by its name."""
    folder, runs = tmp_path_factory.mktemp("torchtitan"), all_runs()
    (folder / "runs.json").write_text(json.dumps(runs))
    script = [sys.executable, Path(__file__).with_name("torchtitan_trainer.py"), folder]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run(script, env=environment, check=True, timeout=300 + 20 * len(runs))
    return lambda name: torch.load(folder / f"{name}.pt")


def losses(run, first=1):
    return torch.tensor([run["steps"][step][0] for step in range(first, STEPS + 1)])


@pytest.mark.parametrize(("name", "variant"), STARTED)
def test_the_first_gradients_match_stock(report, name, variant):
    stock, ours = report(f"{name} stock"), report(f"{name} {variant}")
    # Under FSDP a kept cast would show here too.
    assert (stock["calls"], list(ours["calls"])) == ({}, [variant])
    torch.testing.assert_close(ours["loaded"], stock["loaded"], rtol=0, atol=0)
    errors = {
        key: float((ours["gradients"][key] - want).norm() / want.norm())
        for key, want in stock["gradients"].items()
    }
    print(f"\ngradients: {name} {variant} {max(errors.values()):.4f} {max(errors, key=errors.get)}")
    assert all(error < TOLERANCES[variant.split()[0]] for error in errors.values()), errors
    if LAYOUTS[name].get("is_lopsided"):
        busy, idle = ours["gradients"]["layers.0.feed_forward.routed_experts.w2.bias"].chunk(2)
        assert (busy.any(), idle.any()) == (True, False)


@pytest.mark.parametrize(("name", "variant"), FOLLOWED)
def test_thirty_steps_follow_the_stock_loss(report, name, variant):
    stock, ours = losses(report(f"{name} stock")), losses(report(f"{name} {variant}"))
    print(
        f"\nloss: {name} {variant} {(ours / stock - 1).abs().max():.4f}, from {ours[0]:.2f} to {ours[-1]:.2f}"
    )
    assert not torch.equal(ours, stock)
    torch.testing.assert_close(ours, stock, rtol=0.01, atol=0)
    assert ours[-1] < 0.7 * ours[0]


@pytest.mark.parametrize(("name", "variant"), MOVED)
def test_a_checkpoint_moves_both_ways(report, name, variant):
    for source, target in [("stock", variant), (variant, "stock")]:
        saver, loader = report(f"{name} {source}"), report(f"{name} {target} from {source}")
        assert list(loader["calls"]) == ([] if target == "stock" else [variant])
        assert list(loader["steps"]) == [SAVED + 1, STEPS]
        torch.testing.assert_close(loader["loaded"], saver["saved"], rtol=0, atol=0)
        torch.testing.assert_close(losses(loader, SAVED + 1), losses(saver, SAVED + 1), rtol=0.01, atol=0)


def test_under_fsdp_it_learns_as_stock_with_the_documented_flag(report):
    arguments = documented_commands()[0]
    assert callable(getattr(importlib.import_module(arguments[1]), arguments[3]))
    stock, fused = report("unflagged"), report("flagged")
    assert (stock["calls"], list(fused["calls"])) == ({}, ["fp8 local"])
    # Each step's mean loss, greatest loss and gradient norm.
    assert fused["steps"] != stock["steps"]
    torch.testing.assert_close(fused["steps"], stock["steps"], rtol=0.005, atol=0)
    assert fused["steps"][4][0] < 0.9 * fused["steps"][1][0]


def test_the_documented_narrow_dispatch_is_not_repeated_by_the_default_remat(report):
    assert report("flagged narrow")["calls"] == {"fp8 narrow": 1}


def test_the_example_takes_the_paths_that_it_names(report):
    assert documented_commands()[2] == ["--module", "examples.torchtitan_moe", "--config", "qwen3"]
    # Its Qwen3 has the default remat, which runs the experts again in backward.
    assert report("example qwen3")["calls"] == {"fp8 sorted": 4}
    assert report("example gpt_oss")["calls"] == {"fp8 narrow": 2}
