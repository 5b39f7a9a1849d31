"""The README and the manual: every example runs as it is written there, and every name and link is live."""

import itertools
import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file

import narrowgauge as ng
from narrowgauge.cli import app
from narrowgauge.core.groups import START_ROW
from narrowgauge.core.row_blocks import plan_blocks
from narrowgauge.moe import activations
from narrowgauge.moe.routing import sort_slots
from narrowgauge.quant import recipe as recipes
from narrowgauge.quant.operands import cast
from narrowgauge.train import loop
from support import families, judging, manual_commands, manual_ranks
from support.compare import assert_all_near, assert_near, assert_same_bits
from support.layers import Layer, loop_over_experts
from support.manual import PAGES, ROOT, blocks, code_in, read, table
from support.problems import Problem, ends_of
from support.ranks import Processes, worlds

HAS_GPU = torch.cuda.is_available()
PINNED = (ROOT / "tests" / "interface.txt").read_text().splitlines()
# Shell examples may also call these, whose options are not checked.
OTHER_PROGRAMS = {"compute-sanitizer"}
TESTED = set()

on_two_ranks = worlds(distributed=(2,), kernels=(2,) if HAS_GPU else ())
on_the_cpu = pytest.mark.skipif(HAS_GPU, reason="its model and meshes are on the CPU")


def runs(name):
    """A mark that hands a test the Python block of this name, as `example`."""
    TESTED.add(name)
    return pytest.mark.parametrize("example", [name], indirect=True)


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return blocks("python")[request.param]


def bounds(recipe):
    """The errors that the manual allows a product and a layer."""
    rows = {cells[0].strip('`"'): cells[1:] for cells in table("recipes.md#accuracy")}
    return [float(cell.removesuffix("%")) / 100 for cell in rows[recipe]]


def assert_product(out, x, w, offs, tolerance):
    assert_near(out, Problem(x.detach(), w.detach(), offs, out.detach(), None).exact()[0], tolerance)


def assert_has_gradients(*tensors):
    assert all(0 < tensor.grad.norm() < torch.inf for tensor in tensors)


def narrowgauge(*arguments):
    assert not app(arguments, standalone_mode=False)


# The pages


def test_every_block_is_a_shell_example_or_has_a_test_here():
    languages = {block.language for path in PAGES.values() for _, block in read(path).blocks}
    assert languages == {"python", "sh", "text"}
    assert set(blocks("python")) == TESTED


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in (link for link in read(PAGES[page]).links if not link.startswith("https://")):
        file, _, anchor = link.partition("#")
        target = (PAGES[page].parent / file).resolve() if file else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in read(target).anchors, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(.+?)\)", " ".join(cells[1] for cells in table("README.md#manual")))
    assert sorted([*listed, "README.md"]) == sorted(PAGES)


def test_the_interface_page_lists_the_pinned_names():
    listed = [
        f"{owner}{separator}{name}"
        for section, separator in (("python", "."), ("commands", " "))
        for owners, names in table(f"interface.md#{section}")
        for owner in code_in(owners)
        for name in code_in(names)
    ]
    assert sorted(listed) == sorted(line.partition("(")[0] for line in PINNED)


@pytest.mark.parametrize("page", PAGES)
def test_names_and_keywords_in_the_text_are_public(page):
    signatures = dict(line.partition("(")[::2] for line in PINNED)
    for span in read(PAGES[page]).spans:
        if match := re.match(r"(?:with )?ng(\.[\w.]+)(?:\(([^)]*))?", span):
            name, keywords = f"narrowgauge{match[1]}", re.findall(r"(\w+)=", match[2] or "")
            assert name in signatures, span
            assert set(keywords) <= set(re.findall(r"\w+", signatures[name])), span


# "auto" takes one of the others.
RECIPES = [name for name in recipes.NAMES if name != "auto"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_as_accurate_as_its_page_says(recipe, device):
    cases = Problem.draw([130, 0, 126], 256, 128, device), Layer.draw(128, 128, 128, 2, 2, device)
    for case, bound in zip(cases, bounds(recipe), strict=True):
        assert_all_near(case.run(recipe=recipe), case.exact(), bound)


# Shell examples


@pytest.mark.parametrize("name", blocks("sh"))
def test_a_shell_example_parses(name):
    for words in blocks("sh")[name].commands():
        assert manual_commands.parse(words) or OTHER_PROGRAMS.intersection(words), words


def test_commands_in_the_text_and_in_scripts_parse():
    spans = [span for path in PAGES.values() for span in read(path).spans]
    comments = [line for block in blocks("python").values() for line in re.findall("# (.*)", block.text)]
    for text in {*spans, *comments}:
        if re.match("(narrowgauge|torchrun|make|pip) ", text):
            # A capital stands for a number.
            assert manual_commands.parse(shlex.split(re.sub(r" [A-Z]\b", " 2", text)))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("narrowgauge suite check 1 --rank 2", "No such option"),
        ("narrowgauge train --recipe fp6", "must be one of"),
        ("narrowgauge bench norm", "norm"),
        ("torchrun --nproc-per-node 2 -m narrowgauge train --expert-parallel 4", "must divide"),
        ("make tests", "tests"),
        ("make train ARGS=--step=5", "No such option"),
        ("pip install .[training]", "no extra"),
    ],
)
def test_a_stale_command_would_be_noticed(command, complaint):
    with pytest.raises(Exception, match=complaint):
        manual_commands.parse(shlex.split(command))


@pytest.mark.parametrize(
    ("name", "start", "printed"),
    [("quickstart.md#install", "doctor", "passed"), ("suite.md#the-kernel-suite", "show", "def reference")],
)
def test_a_quick_command_runs(name, start, printed, capsys):
    (words,) = (words for words in blocks("sh")[name].commands() if start in words)
    narrowgauge(*words[1:])
    assert printed in capsys.readouterr().out


@runs("training.md#comparing-runs")
def test_comparing_runs(example, monkeypatch):
    """For one step of the smallest model, without each run's own plot."""
    monkeypatch.setattr(loop, "plot_runs", lambda folders, file: None)
    for _, *arguments in blocks("sh")["training.md#comparing-runs"].commands():
        narrowgauge(*arguments, str(PAGES["README.md"]), "--preset=tiny", "--steps=1", "--device=cpu")
    example.run()
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
    losses = [json.loads(file.read_text())["loss"][0] for file in Path("runs").glob("*/metrics.json")]
    # From the same weights and batches, only the three recipes' rounding tells them apart.
    assert len(set(losses)) == 3
    assert max(losses) < 1.01 * min(losses)


@judging.together
@runs("suite.md#adding-a-problem")
def test_adding_a_problem(example, capsys):
    solution = 'def solution(x):\n    import narrowgauge as ng\n    return ng.comm.all_reduce(x, op="max")\n'
    Path("101_largest.py").write_text(f"{example.text}\n\n{solution}")
    narrowgauge("suite", "show", "101_largest.py")
    assert example.text in capsys.readouterr().out
    judging.expect(judging.judge(Path("101_largest.py").resolve()), "passed")


# Examples in one process


@runs("README.md#training-all-the-weights")
def test_the_readmes_operations(example):
    names = example.run()
    layer, x = names["layer"], names["x"]
    assert_product(names["out"], layer(x), names["w"], names["offs"], bounds("mxfp8")[0])
    assert_has_gradients(x, *layer.parameters())
    assert_near(names["q"].dequantize(), x, 0.11)


@runs("quickstart.md#write-your-own-loop")
def test_the_quick_starts_loop_learns(example, capsys):
    example.run()
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.9 * losses[0]


@runs("recipes.md#accuracy")
def test_measuring_the_error(example, capsys):
    example.run()
    errors = dict(re.findall(r"(\w+): (.+)%", capsys.readouterr().out))
    for recipe in RECIPES:
        assert 0.3 < float(errors[recipe]) / 100 / bounds(recipe)[0] < 1


@runs("grouped-gemm.md#grouped-gemm")
def test_the_grouped_gemm(example):
    names = example.run()
    assert_product(names["out"], names["x"], names["weight"].mT, names["offs"], bounds("fp8")[0])
    assert names["weight"].grad.flatten(1).any(1).tolist() == [True, False, True, True]


@runs("quantize.md#quantization")
def test_casting_and_multiplying(example):
    names = example.run()
    qx = names["qx"]
    assert (qx.data.shape, qx.data.dtype) == ((300, 512), torch.float8_e4m3fn)
    assert (qx.scale.shape, qx.scale.dtype) == ((300, 16), torch.float8_e8m0fnu)
    assert_near(names["x_again"], names["x"], 0.03)
    assert_product(
        names["out"], names["x_again"], names["qw"].dequantize(), ends_of([100, 200], "cpu"), 0.003
    )


@runs("quantize.md#quantized")
def test_loading_a_checkpoints_experts(example):
    q, tensors = ng.quantize(torch.randn(256, 2, 16), "fp8_128x128"), {}
    for expert in range(256):
        name = f"model.layers.3.mlp.experts.{expert}.up_proj.weight"
        tensors |= {name: q.data[expert].clone(), f"{name}_scale_inv": q.scale[expert].clone()}
    Path("DeepSeek-V3").mkdir()
    save_file(tensors, "DeepSeek-V3/model.safetensors")
    assert_same_bits(example.run(ng=ng)["qw"].dequantize(), q.dequantize().mT)


@runs("moe.md#the-moe-layer")
def test_the_layer(example):
    names = example.run()
    assert (names["out"].shape, names["logits"].shape) == (names["x"].shape, (4, 100, 8))
    assert_has_gradients(*names["layer"].parameters())


@pytest.fixture
def small_layer(device):
    """In place of those at the top of the page."""
    return {"layer": ng.moe.MoE(128, 128, 4, 2, device=device), "x": torch.randn(4, 8, 128, device=device)}


@runs("moe.md#experts")
def test_a_router_of_ones_own(example, small_layer):
    names, layer = example.run(ng=ng, **small_layer), small_layer["layer"]
    routing = names["expert_ids"], names["expert_weights"]
    want = loop_over_experts(names["x"], *routing, layer.gate_up, layer.down)
    assert_near(names["out"], want, bounds("fp8")[1])


@runs("moe.md#activations-and-biases")
def test_gpt_osss_experts(example, small_layer):
    names = blocks("python")["moe.md#experts"].run(ng=ng, **small_layer)
    names, layer = example.run(**names), small_layer["layer"]
    x, ids, weights = (names[name].detach() for name in ("x", "expert_ids", "expert_weights"))
    experts = families.Experts(x, ids, weights, x, layer.gate_up, layer.down, *names["biases"].values(), x)
    with mock.patch.object(families, "LIMIT", 7):
        assert_near(names["out"], experts.exact("gpt-oss")[0], bounds("fp8")[1])


@runs("architecture.md#adding-things")
def test_the_activation_is_shown_as_it_is_written(example):
    assert example.text in Path(activations.__file__).read_text()


def test_the_worked_layouts_are_the_codes():
    slots, row_blocks, operands = (
        blocks("text")[f"architecture.md#layouts{n}"].text for n in ("", "/2", "/3")
    )
    shown = {name: json.loads(value) for name, value in re.findall(r"(\w+) +(\[.*\])", slots)}
    order = sort_slots(torch.tensor(shown.pop("expert_ids")), 3)
    assert shown == {name: getattr(order, name).tolist() for name in ("offs", "token_of_row", "row_of_slot")}

    cut = plan_blocks(torch.tensor([130, 130, 290], dtype=torch.int32), 300, "reference")
    spans = [(int(first), int(last) + 1) for first, last in re.findall(r"(\d+)-(\d+)", row_blocks)]
    assert spans == [*itertools.pairwise(cut.table[:6, START_ROW].tolist())]
    formats = recipes.RECIPES["fp8"].x
    casts = cast(
        torch.ones(300, 200), formats, "torchao", "reference", rowwise=True, colwise=True, blocks=cut
    )
    assert re.findall(r"\(.*?\)", operands) == [str(tuple(each.data.shape)) for each in casts[:2]]


@runs("moe.md#cast-weights")
def test_reusing_cast_weights_changes_no_bit(example, small_layer):
    layer, x = small_layer.values()
    example.run(ng=ng, **small_layer)
    reused, layer.gate_up.grad = layer.gate_up.grad, None
    for micro_batch in x.chunk(4):
        layer(micro_batch).sum().backward()
    assert_same_bits(reused, layer.gate_up.grad)


@runs("muon.md#muon")
def test_muon_steps_a_whole_model(example):
    names = example.run()
    state = {name: names["optimizer"].state[weight] for name, weight in names["model"].named_parameters()}
    assert {name for name in state if "momentum_buffer" in state[name]} == {"1.gate_up", "1.down"}
    assert {name for name in state if "exp_avg" in state[name]} == {"0.weight", "1.router"}


# Examples with transformers


def assert_runs_on_our_experts(model):
    """They are as far from transformers' own as FP8 is."""
    assert model.config._experts_implementation == "narrowgauge"
    block = model.model.layers[0].mlp
    x = torch.randn(1, 32, model.config.hidden_size, device=model.device, dtype=model.dtype)
    ours = block(x)
    model.set_experts_implementation("eager")
    assert bounds("bf16")[1] < (ours - block(x)).norm() / ours.norm() < bounds("fp8")[1]


def small_model():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, num_experts=4, num_experts_per_tok=2))


@runs("README.md#training-all-the-weights/2")
def test_the_readmes_model(example):
    model = example.run()["model"]
    assert_has_gradients(*model.parameters())
    assert_runs_on_our_experts(model)


@runs("transformers.md#transformers")
def test_a_pretrained_model(example, monkeypatch):
    """A folder of the model's name takes its place."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    small_model().save_pretrained("Qwen/Qwen3-30B-A3B")
    assert_runs_on_our_experts(example.run()["model"])


@pytest.fixture
def released_model(example, monkeypatch):
    """A folder of the model's name takes its place."""
    from support import tiny_models

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny_models.save("Qwen/Qwen3-30B-A3B")


@runs("README.md#narrowgauge")
def test_the_readmes_adapter(example, released_model):
    model = example.run()["model"]
    tokens = torch.randint(64, (2, 16), device=model.device)
    model(tokens, labels=tokens).loss.backward()
    factors = [weight for name, weight in model.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(factors) == 2
    assert_has_gradients(*factors)


@runs("finetuning.md#in-your-own-script")
def test_fine_tuning_from_a_name_to_a_merged_model(example, released_model, capsys, monkeypatch):
    pytest.importorskip("trl", reason="needs TRL, which the finetune extra has")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").absolute())
    chat = code_in(table("finetuning.md#data")[1][0])[0]
    Path("chats.jsonl").write_text(f"{chat}\n" * 2)
    names = example.run()
    assert "1 fused; adapters fused in 1" in capsys.readouterr().out
    for name in FINE_TUNING:
        names = blocks("python")[name].run(**names)
    assert "Define kernel (n.):" in capsys.readouterr().out
    assert type(names["trainer"].optimizer.optimizer) is ng.optim.Muon
    merged, base = (type(names["base"]).from_pretrained(each) for each in ("merged", names["name"]))
    assert not torch.equal(*(each.model.layers[0].mlp.experts.down_proj for each in (merged, base)))


FINE_TUNING = [f"finetuning.md#{anchor}" for anchor in ("using-the-adapter", "using-the-adapter/2", "muon")]
TESTED.update(FINE_TUNING)


def test_the_table_of_memory_is_as_computed():
    from support import memory

    assert table("finetuning.md#memory") == [memory.row(name) for name in memory.MODELS]


@on_the_cpu
@runs("export.md#export")
def test_training_for_a_format_and_exporting_it(example, released_model):
    from narrowgauge.integrations.transformers import load

    trained = []
    example.run(name="Qwen/Qwen3-30B-A3B", tokenizer=None, train=trained.append)
    assert trained[0].config._experts_implementation == "narrowgauge_mxfp4"
    assert load("served").model.layers[0].mlp.experts.down_proj.packing.format == "mxfp4"


@runs("transformers.md#expert-parallelism")
def test_splitting_a_model(example):
    """On one rank, since each would take seconds to import transformers."""
    model, tokens = small_model(), torch.randint(64, (2, 16))
    want = model(tokens, labels=tokens).loss
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        example.run(model=model, device="cpu")
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        gradient = model.model.layers[0].mlp.experts.down_proj.grad
        assert gradient.device_mesh.mesh_dim_names == ("dp", "ep")
        assert 0 < gradient.to_local().norm() < torch.inf
        assert_near(loss, want, 0.001)
    finally:
        dist.destroy_process_group()


# Examples on several ranks


def torchrun(example, results):
    """Run a script on two ranks that are the whole world. Returns `results`, each by rank."""
    with Processes(2) as pool:
        world = pool.world(2, "kernels" if HAS_GPU else "distributed")
        answers = world.run(manual_ranks.run_script, [()] * 2, example=example, results=results)
    return zip(*answers, strict=True)


def run_on(world, example, given, results, leaves=()):
    """With each rank's `given` names, of which `leaves` need gradients. Returns `results`, each by rank."""
    options = {"example": example, "results": results, "leaves": leaves}
    return zip(*world.run(manual_ranks.run_fragment, [(own,) for own in given], **options), strict=True)


@pytest.mark.xdist_group("processes")
@runs("collectives.md#collectives")
def test_the_collectives(example):
    xs, totals, ys = torchrun(example, "x, total, y")
    assert_same_bits(*totals)
    assert_near(totals[0], xs[0].float() + xs[1], 0.05)
    assert_all_near(ys, [torch.cat(xs).float() @ x[:256].float() for x in xs], 0.003)


@pytest.mark.xdist_group("processes")
@runs("expert-parallel.md#expert-parallelism")
def test_the_layer_across_ranks(example):
    routers, downs = torchrun(example, "layer.router.grad, layer.down.grad")
    assert_same_bits(*routers)
    assert [gradient.flatten(1).any(1).tolist() for gradient in downs] == [[True] * 4] * 2


@worlds(kernels=(3,))
@runs("collectives.md#your-own-kernels")
def test_a_kernel_of_ones_own(example, world):
    (outs,) = run_on(world, example, [{}] * 3, "[out]")
    assert [out.unique().tolist() for out in outs] == [[2], [0], [1]]


@on_the_cpu
@worlds(distributed=(2,))
@runs("expert-parallel.md#the-module")
def test_the_layer_beside_fsdp_has_the_summed_gradients(example, world):
    whole, x = manual_ranks.Model(), torch.randn(20, 32)
    whole(x).backward()
    inputs = [(whole.state_dict(), own) for own in x.chunk(2)]
    for gradients in world.run(manual_ranks.gradients_beside_fsdp, inputs, example=example):
        assert_all_near(gradients, [weight.grad for weight in whole.parameters()], 0.01)


@on_two_ranks
@runs("expert-parallel.md#your-own-experts")
def test_experts_of_ones_own(example, world):
    x, w = torch.randn(2, 20, 128), torch.randn(4, 128, 32)
    ids, weights = torch.randint(4, (2, 20, 2)), torch.rand(2, 20, 2)
    given = [
        {"x": x[r], "expert_ids": ids[r], "expert_weights": weights[r], "num_experts": 4, "w": w.chunk(2)[r]}
        for r in range(2)
    ]
    (outs,) = run_on(world, example, given, "[out]")
    assert_all_near(outs, torch.einsum("rth,rtk,rtkhn->rtn", x, weights, w[ids]), 0.05)


@on_two_ranks
@runs("scaling.md#narrow-collectives")
def test_fsdp_rounds_only_the_matrices(example, world):
    for stored, (weight, bias) in world.run(manual_ranks.gather_under_fsdp, [()] * 2, example=example):
        assert 0.01 < (weight - stored[0]).norm() / stored[0].norm() < 0.03
        assert_same_bits(bias, stored[1])


@on_two_ranks
@runs("muon.md#tensor-parallel")
def test_orthogonalizing_shards(example, world):
    x = torch.randn(32, 96)
    (shards,) = run_on(world, example, [{"shard": own} for own in x.split([40, 56], 1)], "[shard]")
    assert_near(torch.cat(shards, 1), ng.optim.newton_schulz(x), 0.03)


@on_two_ranks
@runs("muon.md#a-sharded-adam-step")
def test_the_sharded_adam_step_is_torchs(example, world):
    whole, gradients = torch.randn(256), torch.randn(2, 256)
    given = [
        {"shard": shard, "flat_grads": own, "m": torch.zeros(128), "v": torch.zeros(128)}
        for shard, own in zip(whole.chunk(2), gradients, strict=True)
    ]
    weights, shards = run_on(world, example, given, "weights, shard")
    whole.grad = gradients.mean(0)
    torch.optim.AdamW([whole], weight_decay=0).step()
    assert_near(torch.cat(shards), whole, 1e-6)
    assert_same_bits(weights[0], torch.cat(shards).bfloat16())


@on_two_ranks
@runs("vocabulary.md#vocabulary-parallel-losses")
def test_losses_over_a_split_vocabulary(example, world):
    hidden, weight, target = torch.randn(4, 16), torch.randn(128, 16) / 4, torch.tensor([3, -100, 64, 127])
    logits = hidden @ weight.T
    given = {"hidden": hidden, "target": target, "sampled": logits.argmax(1)}
    shares = [given | {"own_weight": own} for own in weight.chunk(2)]
    losses, log_p, gradients = run_on(
        world, example, shares, "losses, log_p, own_weight.grad", leaves=["own_weight"]
    )
    F.cross_entropy(hidden @ weight.requires_grad_().T, target).backward()
    assert_near(losses[0], F.cross_entropy(logits, target, reduction="none"), 1e-4)
    assert_near(torch.cat(gradients), weight.grad, 1e-4)
    assert_near(log_p[0], ng.vocab.log_probs(logits, given["sampled"], top_k=50, top_p=0.95), 1e-4)
