import itertools
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from narrowgauge.bench import timing
from narrowgauge.bench.comm.races import Race
from narrowgauge.bench.comm.racing import _measure
from narrowgauge.cli import bench
from narrowgauge.core.errors import UserError
from narrowgauge.quant import rounding
from support.problems import break_fp8_wgrad
from support.results import assert_reads_like_its_sample

SHAPE = ("bench", "gemm", "--no-peers", "--shape", "384,128,256,2")
QUANT = ("bench", "quant", "--no-peers", "--shape", "256,64")


@pytest.fixture
def timed(monkeypatch):
    """Stands in for the GPU and its clock: the nth call that is timed takes n milliseconds."""
    calls = []
    monkeypatch.setattr(bench, "_gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(timing, "time_call", lambda call: (call(), calls.append(call), len(calls))[-1])
    return calls


def test_it_writes_a_table_json_and_a_plot(command, timed):
    status, output, _ = command(*SHAPE, "--rounds", "1", "--json", "a.json", "--plot", "a.png")
    assert status == 0
    assert "384, 128, 256, 2" in output
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"], document["card"]) == ("narrowgauge.bench.gemm", 1, "CPU")
    assert "torch" in document["versions"]
    (result,) = document["results"]
    steps = {"fp8": 1 / 2, "mxfp8": 1 / 3, "bf16": 1 / 4}
    assert result["ratios"] == steps | {"nvfp4": 7 / 8, "cast x": 10 / 9, "cast grad": 12 / 11}
    assert document["summary"]["geometric mean"] == pytest.approx(result["ratios"])
    assert all(0.03 < error < 0.045 for error in result["errors"]["fp8"].values())


def test_casts_are_reported_as_a_share_of_a_copy(command, timed):
    status, output, _ = command(*QUANT, "--rounds", "1", "--json", "a.json", "--plot", "a.svg")
    assert status == 0
    assert "nvfp4 128 groups" in output
    assert "<svg" in Path("a.svg").read_text()
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.quant", 1)
    shares = {result["name"]: result["share_of_copy"] for result in document["results"]}
    assert shares["mxfp8 both"] == pytest.approx((2 + 2 * 33 / 32) / 4 / 5)
    assert shares["nvfp4 rows"] == pytest.approx((2 + 9 / 16) / 4 / 9)


def test_a_wrong_cast_is_not_timed(command, timed, monkeypatch):
    calls, encode = itertools.count(), rounding.encode
    monkeypatch.setattr(rounding, "encode", lambda *args: encode(*args) ^ (next(calls) == 2))
    assert command(*QUANT)[::2] == (1, "error: mxfp8 rows gives a wrong result, so it is not timed\n")
    assert not timed


@pytest.mark.parametrize(("shape", "message"), [("64", "two whole numbers"), ("64,48", "multiples of 32")])
def test_a_bad_shape_to_cast_is_refused(command, timed, shape, message):
    status, _, error = command(*QUANT, "--shape", shape)
    assert status == 1
    assert message in error


def test_rounds_alternate_and_give_medians(timed):
    first, second = (lambda: 1), (lambda: 2)
    assert timing.alternate({"first": first, "second": second}, 3) == {"first": 4, "second": 3}
    assert timed == [first, second, second, first, first, second]


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_a_wrong_result_is_not_timed(command, timed, monkeypatch, wrong):
    break_fp8_wgrad(monkeypatch, lambda out: out.fill_(wrong))
    status, _, error = command(*SHAPE)
    assert (status, timed) == (1, [])
    assert error.startswith("error: fp8: dw is ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--shape", "1,2,3"), "four whole numbers, M,N,K,G; got '1,2,3'"),
        (("--shape", "100,128,128,1"), "multiples of 128"),
        (("--json", "absent/a.json"), "cannot write to absent/a.json"),
        (("--json", "."), "it is a directory"),
        (("--plot", "a.doc"), "must end in .png, .svg, .pdf; got 'a.doc'"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(command, timed, arguments, message):
    status, _, error = command(*SHAPE, *arguments)
    assert (status, timed, len(error.splitlines())) == (1, [], 1)
    assert message in error


def test_it_says_so_when_there_is_no_gpu(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command(*SHAPE) == (1, "", "error: benchmarks need an NVIDIA GPU, and torch sees none\n")


MOE = ("bench", "moe", "--shape", "128,128,8,2,256", "--rounds", "1", "--no-compiled", "--no-peers")


def test_the_moe_block_is_reported_beside_transformers(command, timed):
    status, output, _ = command(*MOE, "--json", "a.json", "--plot", "a.png")
    assert status == 0
    assert "transformers eager" in output
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.moe", 1)
    (result,) = document["results"]
    assert result["skewed_share"] == pytest.approx(0.9, abs=0.01)
    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows["fp8"]["errors"]) == ["out", "x", "router", "gate_up", "down"]
    assert all(0.04 < error < 0.09 for error in rows["fp8"]["errors"].values())
    kept = {name: row["cast_weight_bytes"] for name, row in rows.items() if row["cast_weight_bytes"]}
    in_nvfp4 = dict.fromkeys(["nvfp4", "nvfp4a16"], 8 * (3 * 128 * 128 * 2 + 2 * 4))
    assert kept == dict.fromkeys(["mxfp8", "fp8", "mxfp4", "fp8, skewed"], 8 * 3 * (128 * 128 + 4)) | in_nvfp4
    assert (
        256 * 128 * 2 * 5
        < rows["fp8"]["activation_bytes"]
        < rows["transformers eager"]["activation_bytes"] / 2
    )


def test_the_sweep_is_over_transformers_quicker_experts(command, timed, monkeypatch):
    times = itertools.count(1)
    monkeypatch.setattr(timing, "time_kernels", lambda calls: next(times))
    monkeypatch.setattr("narrowgauge.bench.moe.sweep.TOKENS", (1, 64))
    status, output, error = command(*MOE, "--sweep", "--json", "a.json", "--plot", "a.png")
    assert status == 0, error
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.sweep", 1)
    assert_reads_like_its_sample(document)
    assert [row["tokens"] for row in document["rows"]] == [1] * 12 + [64] * 10
    # One token's forward passes were the 1st and 3rd for transformers, and the 5th, 7th and 9th for us.
    assert re.search(r" 1 +1\.000 +0\.20x +0\.14x +0\.11x", output)
    assert command(*MOE, "--sweep", "--hold", "1")[0] == 1


@pytest.mark.filterwarnings("ignore")
def test_the_trainers_experts_are_checked_and_timed_beside_ours(command, timed, monkeypatch):
    for name in ("torchtitan", "megatron.core"):
        pytest.importorskip(name, reason="needs both trainers")
    with torch.compiler.set_stance("force_eager"):
        status, _, error = command(*MOE, "--sorted", "--compiled", "--json", "a.json", "--plot", "a.png")
        assert status == 0, error
        assert_reads_like_its_sample(document := json.loads(Path("a.json").read_text()))
        rows = document["results"][0]["rows"]
        assert [(row["trainer"], row["experts"], row["speedup"]) for row in rows] == [
            *(
                ("torchtitan", name, 1 / n)
                for n, name in enumerate(["stock", "stock, compiled", "bf16", "fp8"], 1)
            ),
            *(("megatron", name, 5 / n) for n, name in enumerate(["stock", "bf16", "fp8"], 5)),
        ]
        assert all(row["error"] > 0.03 for row in rows if row["experts"] == "fp8")
        break_fp8_wgrad(monkeypatch, lambda out: out.zero_())
        assert "torchtitan, fp8: weights is 100.00% from stock" in command(*MOE, "--sorted")[2]


@pytest.mark.gpu
def test_held_sms_the_peak_and_kernel_times_are_measured(command, device):
    status, _, error = command(*MOE, "--hold", "2", "--json", "a.json")
    assert status == 0, error
    for row in json.loads(Path("a.json").read_text())["results"][0]["rows"]:
        assert list(row["held_milliseconds"]) == ["2"]
        # The weights' gradients alone.
        assert row["peak_bytes"] > 8 * 3 * 128 * 128 * 2
    assert timing.time_kernels([torch.ones(9, device=device).neg]) > 0


def test_a_wrong_moe_block_is_not_timed(command, timed, monkeypatch):
    break_fp8_wgrad(monkeypatch, lambda out: out.zero_())
    status, _, error = command(*MOE)
    assert (status, timed) == (1, [])
    assert error.startswith("error: mxfp8: gate_up is 100.00% from float64")


@pytest.mark.parametrize(
    ("shape", "message"), [("narrow", "fine, wide or five"), ("8,8,2,3,8", "k at most E")]
)
def test_a_bad_moe_shape_is_refused(command, timed, shape, message):
    status, _, error = command(*MOE, "--shape", shape)
    assert (status, timed) == (1, [])
    assert message in error


EXPERTS = ("bench", "experts", "--shape", "128,136,4,2,96", "--rounds", "1")


def test_each_family_is_reported_beside_swiglu(command, timed, monkeypatch):
    monkeypatch.setattr("narrowgauge.bench.moe.lengths.STEPS", 2)
    status, output, _ = command(*EXPERTS, "--json", "a.json", "--plot", "a.png")
    assert status == 0
    assert "gpt-oss" in output
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.experts", 1)
    assert_reads_like_its_sample(document)
    rows = {row["family"]: row for row in document["families"] if row["recipe"] == "fp8"}
    assert [row["over_swiglu"] for row in rows.values()] == [1, 2, 3, 4, 5]
    assert {"gate_up_bias", "down_bias"} < set(rows["gpt-oss"]["errors"])
    assert all(0.02 < max(row["errors"].values()) < 0.09 for row in rows.values())
    assert len({(row["changing"], row["replayed"]) for row in document["lengths"]}) == 4


def test_a_wrong_family_is_not_timed(command, timed, monkeypatch):
    break_fp8_wgrad(monkeypatch, lambda out: out.zero_())
    status, _, error = command(*EXPERTS)
    assert (status, timed) == (1, [])
    assert error.startswith("error: SwiGLU in fp8: gate_up is 100.00% from float64")


@pytest.fixture
def tiny_checkpoints(monkeypatch):
    from narrowgauge.bench.finetune import decoding, layer, steps

    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "vocab_size": 64, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    own = {
        "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
        "gpt_oss": {"num_local_experts": 4, "intermediate_size": 96},
    }
    for name, case in steps.CASES.items():
        model = case.model._replace(sizes=case.model.sizes | sizes | own[case.model.type])
        timed = (64,) * bool(case.timed_tokens)
        # FlexAttention has no backward pass on a CPU.
        tiny = case._replace(
            model=model, peak_tokens=16, timed_tokens=timed, attention=case.attention and "eager"
        )
        monkeypatch.setitem(steps.CASES, name, tiny)
    monkeypatch.setattr(steps, "SEQUENCE", 32)
    monkeypatch.setattr(decoding, "LAYERS", 1)
    monkeypatch.setattr(decoding, "NEW_TOKENS", 2)
    for name, value in (("MODEL", steps.CASES["qwen3-fp8"].model), ("TOKENS", (200,)), ("CALLS", 1)):
        monkeypatch.setattr(layer, name, value)


FINETUNE = ("bench", "finetune", "--rounds", "1", "--folder", ".")


def test_fine_tuning_is_reported_for_each_layout(command, timed, tiny_checkpoints):
    status, output, error = command(*FINETUNE, "--json", "a.json", "--plot", "a.png")
    assert status == 0, error
    assert "gpt-oss-120b" in output
    assert sorted(path.name for path in Path().iterdir()) == ["a.json", "a.png"]
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.finetune", 1)
    baseline, *ours = (max(row["errors"].values()) for row in document["layer"])
    assert baseline < 0.015 < min(ours) <= max(ours) < 0.09
    assert len(document["layer"][1]["errors"]) == 7
    assert [len(result["ours"]) for result in document["steps"]] == [1, 0, 1, 1, 0]
    assert [row["speedup"] == 1 for row in document["generate"]] == [True, False, False, False]
    assert_reads_like_its_sample(document)


def test_a_case_starts_with_the_last_one_freed_and_saved(command, timed, tiny_checkpoints, monkeypatch):
    from narrowgauge.bench.finetune import steps

    models, alive, load = [], [], steps.load

    def load_into_a_cycle(*args, **options):
        model = load(*args, **options)
        vars(model)["itself"] = model
        models.append(weakref.ref(model))
        return model

    def run_out_of_memory(*_):
        alive.extend(each() is not None for each in models)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(steps, "load", load_into_a_cycle)
    monkeypatch.setattr(steps.Weights, "expanded", run_out_of_memory)
    cases = ("--case", "qwen3-nvfp4", "--case", "gpt-oss-20b")
    status, _, error = command(*FINETUNE, *cases, "--json", "a.json")
    assert (status, "too little free memory for gpt-oss-20b" in error, alive) == (1, True, [False])
    assert [each["case"] for each in json.loads(Path("a.json").read_text())["steps"]] == ["qwen3-nvfp4"]


@pytest.mark.parametrize(
    ("case", "words"), [("layer", "frozen FP8: out is"), ("gpt-oss-20b", "gpt-oss-20b: the logits are")]
)
def test_wrongly_read_weights_are_not_timed(case, words, command, timed, tiny_checkpoints, monkeypatch):
    from narrowgauge.quant import frozen

    real = frozen.freeze
    monkeypatch.setattr(frozen, "freeze", lambda *args: (w := real(*args))._replace(data=w.data.flip(0) ^ 8))
    # Larger weights, so that the experts matter.
    from narrowgauge.bench.finetune import steps

    monkeypatch.setitem(steps.CASES["gpt-oss-20b"].model.sizes, "initializer_range", 0.2)
    status, _, error = command(*FINETUNE, "--case", case)
    assert (status, words in error) == (1, True), error


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--case", "qwen"), "must be one of layer, qwen3-fp8"), (("--folder", "absent"), "must be a folder")],
)
def test_a_bad_case_or_folder_is_named(arguments, words, command, timed):
    status, _, error = command(*FINETUNE, *arguments)
    assert (status, words in error) == (1, True)


MUON = ("bench", "muon", "--no-peers", "--rounds", "1", "--shape", "64,96", "--shape", "2,80,48")


def test_muons_parts_are_reported_beside_torchs(command, timed):
    status, output, _ = command(*MUON, "--json", "a.json", "--plot", "a.png")
    assert status == 0
    assert "newton_schulz, 2 x 80 x 48" in output
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(Path("a.json").read_text())
    assert (document["format"], document["version"]) == ("narrowgauge.bench.muon", 1)
    ours = [result for result in document["results"] if result["contender"] == "ours"]
    assert [result["speedup"] for result in ours] == [1 / 2, 3 / 4, 5 / 6, 7 / 8]
    assert all(0.001 < result["error"] < 0.03 for result in ours)


def test_a_wrong_symmetric_product_is_not_timed(command, timed, monkeypatch):
    monkeypatch.setattr("narrowgauge.gemm.syrk.reference.triangular", lambda terms, out: out.zero_())
    status, _, error = command(*MUON)
    assert (status, timed) == (1, [])
    assert error.startswith("error: ours: syrk is 100.00% from float64")


def test_a_bad_muon_shape_is_refused(command, timed):
    assert command(*MUON, "--shape", "64")[::2] == (
        1,
        "error: a shape is M,N or B,M,N, each from 1 to 2^20; got '64'\n",
    )


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone"]])
def test_the_collectives_are_timed_on_streams_or_beside_nccl(launcher, tmp_path):
    options = [
        "--ranks",
        "2",
        "--mib",
        "4",
        "--side",
        "512",
        "--rounds",
        "1",
        "--json",
        "a.json",
        "--plot",
        "a.png",
    ]
    command = [sys.executable, *launcher, "-m", "narrowgauge", "bench", "comm", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    document = json.loads((tmp_path / "a.json").read_text())
    contenders = {result["contender"] for result in document["results"]}
    assert (document["format"], document["version"]) == ("narrowgauge.bench.comm", 1)
    assert ("NCCL" in contenders, "as streams of one GPU" in done.stdout) == (bool(launcher), not launcher)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_collective_is_not_timed():
    world = SimpleNamespace(
        groups=[SimpleNamespace(rank=lambda: 0)], run=lambda work: [work(None)], slowest=float
    )
    race = Race(
        "all_reduce", {"staged": lambda group: torch.full((4,), torch.nan)}, lambda rank: torch.ones(4)
    )
    with pytest.raises(UserError, match="all_reduce, staged: the result is inf% off, so it is not timed"):
        _measure(world, race, 1)
