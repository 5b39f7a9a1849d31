"""The command on several ranks: processes on gloo, which share the GPU if there is one."""

import collections
import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from narrowgauge.core.errors import UserError
from narrowgauge.train.checkpoint import load_metrics
from narrowgauge.train.model import build_model
from narrowgauge.train.parallelism import Parallelism
from narrowgauge.train.ranks import Ranks
from narrowgauge.train.settings import Flags
from narrowgauge.train.shards import read_shards
from support.workers import sharing

from . import mishaps
from .launching import Launcher

pytestmark = sharing("training ranks")

TEXT = Path(collections.__file__)
ON_GPU = torch.cuda.is_available()
# Of the loss. A GPU computes in bf16, and a CPU in float32.
ROUNDING = 3e-3 if ON_GPU else 1e-5


@pytest.fixture(scope="module")
def launch():
    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def train(launch, tmp_path_factory):
    """A whole run, made once. Returns its metrics, and the norm of each parameter's first gradient."""
    runs = {}

    def run(ranks, options, *, on_nccl=False):
        if (key := (ranks, options, on_nccl)) not in runs:
            out = tmp_path_factory.mktemp("run") / "run"
            watch = partial(mishaps.watch_gradients, out)
            watch = partial(mishaps.on_nccl, partial(watch, may_wait=True)) if on_nccl else watch
            assert_exits(launch(ranks, TEXT, "--out", out, *options.split(), around=watch), 0)
            parts = [json.loads(Path(f"{out}.{rank}.json").read_text()) for rank in range(ranks)]
            norms = {name: math.sqrt(sum(part[name] for part in parts)) for name in parts[0]}
            runs[key] = saved(out), norms
        return runs[key]

    return run


def saved(out):
    return load_metrics(out / "checkpoint.safetensors")


def shards(out):
    return sorted(path.name for path in out.glob("checkpoint-*"))


def assert_exits(exits, status):
    assert [each.status for each in exits] == [status] * len(exits), "".join(each.errors for each in exits)
    assert not any(each.output for each in exits[1:])


def assert_refused(exits, message):
    assert_exits(exits, 1)
    (line,) = exits[0].errors.splitlines()
    assert message in line
    assert not any(each.errors for each in exits[1:])


def assert_follows(actual, expected, tolerance):
    assert actual.loss == pytest.approx(expected.loss, rel=tolerance)
    assert actual.validation_loss[-1] == pytest.approx(expected.validation_loss[-1], rel=tolerance)


@sharing("training ranks", part="long runs")
@pytest.mark.parametrize(("ranks", "split"), [(2, 1), (2, 2), (4, 1), (4, 2), (4, 4)])
def test_ranks_follow_one_rank(ranks, split, train):
    # A CPU has time for only some long runs, and emulates FP8 slowly.
    recipe = "bf16" if split == 2 and not ON_GPU else "fp8"
    steps = 100 if split == 2 or ON_GPU else 3
    options = f"--preset micro --steps {steps} --recipe {recipe}"
    expected, expected_norms = train(1, options)
    actual, norms = train(ranks, f"{options} --expert-parallel {split}")
    assert expected.loss[-1] < (0.7 if steps == 100 else 1) * expected.loss[0]
    # One batch's loss is noisy once rounding has changed a routing choice, so 1% is for ten steps together.
    assert_follows(actual, expected, 0.02)
    ours, theirs = ([sum(run.loss[i : i + 10]) for i in range(0, steps, 10)] for run in (actual, expected))
    assert ours == pytest.approx(theirs, rel=0.01)
    assert actual.validation_loss[-1] == pytest.approx(expected.validation_loss[-1], rel=0.01)
    # The norm is over 1, so the gradients compared here were clipped.
    assert 1 < actual.gradient_norm[0] == pytest.approx(expected.gradient_norm[0], rel=0.01)
    assert norms == pytest.approx(expected_norms, rel=0.02 if recipe == "fp8" else 1e-4)


@sharing("training ranks", part="options")
@pytest.mark.parametrize(
    ("ranks", "spread", "options", "tolerance"),
    [
        (4, "--expert-parallel 2", "--recipe bf16 --optimizer muon", 1e-3),
        (3, "", "--experts grouped_mm", 1e-4),
        (2, "--expert-parallel 2", "--recipe nvfp4 --freeze-experts", 0.05),
        (2, "--fsdp-wire fp8", "--recipe mxfp8", 0.15),
        (4, "--expert-parallel 2 --fsdp-wire fp8", "--recipe fp8", 0.15),
    ],
)
def test_options_give_the_gradients_of_one_rank(ranks, spread, options, tolerance, train):
    options = f"--preset micro2 --steps 3 {options}"
    (expected, expected_norms), (actual, norms) = train(1, options), train(ranks, f"{options} {spread}")
    assert norms == pytest.approx(expected_norms, rel=max(tolerance, 10 * ROUNDING))
    assert_follows(actual, expected, max(tolerance / 20, ROUNDING))
    if "--fsdp-wire" in spread and not ON_GPU:
        # Rounded weights show in the first loss.
        assert actual.loss[0] != pytest.approx(expected.loss[0], rel=2e-5)


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("ranks", "spread", "options", "tolerance"),
    [
        (2, "--expert-parallel 2", "--recipe bf16 --optimizer muon", 10 * ROUNDING),
        (4, "--expert-parallel 2 --fsdp-wire fp8", "--recipe fp8", 0.15),
    ],
)
def test_ranks_on_nccl_give_the_gradients_of_one_rank(ranks, spread, options, tolerance, train):
    options = f"--preset micro2 --steps 3 {options}"
    expected, expected_norms = train(1, options)
    actual, norms = train(ranks, f"{options} {spread}", on_nccl=True)
    assert norms == pytest.approx(expected_norms, rel=tolerance)
    assert_follows(actual, expected, max(tolerance / 20, ROUNDING))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
# Three ranks cut the four experts into shards of two, and pad the last.
@pytest.mark.parametrize(("ranks", "split", "share"), [(2, 2, 0.5), (3, 1, 0.45), (4, 2, 0.25)])
def test_a_rank_builds_only_its_share_of_one_ranks_weights(ranks, split, share, launch, tmp_path):
    options = ["--preset", "tiny", "--seed", 5, "--device", "cpu", "--expert-parallel", split]
    stop = partial(mishaps.stop_once_built, tmp_path)
    assert_exits(launch(ranks, TEXT, "--out", tmp_path / "run", *options, around=stop), 0)
    model = build_model(Flags(seed=5).with_defaults(on_gpu=False), torch.device("cpu"))
    expected = {f"model/{name}": weight.detach() for name, weight in model.named_parameters()}
    actual = {name: torch.full_like(weight, torch.nan) for name, weight in expected.items()}
    dcp.load(actual, checkpoint_id=tmp_path / "state", no_dist=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    whole = sum(weight.nbytes for weight in expected.values())
    peaks = [int((tmp_path / f"peak.{rank}").read_text()) for rank in range(ranks)]
    assert sum(peaks) >= whole
    # The largest matrix is 6% of this model.
    assert max(peaks) < (share + 0.07) * whole


SHORT = "--preset micro --steps 8 --recipe bf16"


def test_compiled_ranks_follow_one_rank(launch, train, tmp_path):
    options = [*SHORT.split(), "--compile", "--expert-parallel", 2]
    exits = launch(2, TEXT, "--out", tmp_path, *options, around=mishaps.compile_quickly)
    assert [each.status for each in exits] == [0, 0], exits[0].errors
    # The norms, attention and the experts.
    assert "\n3 graphs" in exits[0].output
    assert_follows(saved(tmp_path), train(1, SHORT)[0], ROUNDING)


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=pytest.mark.gpu)])
def test_a_signal_to_one_rank_stops_all_and_any_ranks_resume(optimizer, launch, train, tmp_path):
    options = SHORT if optimizer == "adamw" else f"{SHORT} --optimizer muon"
    # A single file is read by several ranks; shards by ranks that cut them otherwise, and then by one.
    stages = [(1, 1, 1, signal.SIGINT), (4, 2, 3, signal.SIGTERM), (3, 1, 5, signal.SIGINT)]
    for ranks, split, step, number in stages:
        start = [TEXT, *options.split()] if ranks == 1 else ["--resume"]
        stop = partial(mishaps.signal_last_rank, number, step)
        assert_exits(
            launch(ranks, *start, "--out", tmp_path, "--expert-parallel", split, around=stop), 128 + number
        )
        assert saved(tmp_path).steps_taken == step + 1
        assert shards(tmp_path) == [f"checkpoint-shards-{step + 1}"] * (ranks > 1)
    assert_exits(launch(1, "--resume", "--out", tmp_path), 0)
    assert shards(tmp_path) == []
    assert_follows(saved(tmp_path), train(1, options)[0], ROUNDING if optimizer == "adamw" else 10 * ROUNDING)


@pytest.mark.parametrize("how", ["killed in backward", "killed among the shards", "killed before the switch"])
def test_a_killed_run_resumes_to_the_same_bits(how, launch, train, tmp_path):
    options = f"{SHORT} --expert-parallel 2"
    kill = partial(mishaps.fail_after_one_checkpoint, how)
    exits = launch(2, TEXT, "--out", tmp_path, *options.split(), around=kill)
    assert -signal.SIGKILL in [each.status for each in exits], exits[0].errors
    assert saved(tmp_path).steps_taken == 2
    assert ("checkpoint-shards-4" in shards(tmp_path)) == (how != "killed in backward")
    assert_exits(launch(2, "--resume", "--out", tmp_path, "--expert-parallel", 2), 0)
    assert shards(tmp_path) == ["checkpoint-shards-8"]
    assert_follows(saved(tmp_path), train(2, options)[0], 0)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("out of memory", "ran out of memory; try a smaller --preset"),
        ("full disk", "cannot write to"),
        ("device fault", "rank 1: communication failed, and any earlier checkpoint is kept: rank 1 was sent"),
    ],
)
def test_an_error_on_one_rank_ends_all_with_one_line(how, message, launch, tmp_path):
    fail = partial(mishaps.fail_after_one_checkpoint, how)
    assert_refused(launch(2, TEXT, "--out", tmp_path, *SHORT.split(), around=fail), message)
    assert saved(tmp_path).steps_taken == 2


def test_ranks_that_disagree_are_refused_and_leave_nothing(launch, tmp_path):
    differ = partial(mishaps.add_arguments_on_rank_1, ["--seed", "1"])
    exits = launch(2, TEXT, "--out", tmp_path / "run", around=differ)
    assert_refused(exits, "all ranks need the same options, but ranks 0 and 1 differ")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ranks", "split", "flags", "message"),
    [
        (4, 3, {}, "must divide the 4 ranks; got 3"),
        (3, 3, {}, "must divide the tiny preset's 4 experts; got 3"),
        (2, 2, {"experts": "eager"}, "needs --experts narrowgauge"),
        (9, 1, {}, "batch is enough for 8 ranks; got 9"),
    ],
)
def test_a_spread_that_cannot_work_is_refused(ranks, split, flags, message):
    with pytest.raises(UserError, match=message):
        Parallelism(Ranks(size=ranks), split).check_suits(Flags(**flags).with_defaults(on_gpu=False))


@sharing("training ranks", part="options")
def test_torchrun_trains_and_damage_to_its_shards_is_found(launch, tmp_path):
    out, copy = tmp_path / "runs/001", tmp_path / "copy"
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    options = "--preset tiny --steps 2 --expert-parallel 2"
    result = subprocess.run(
        [sys.executable, *torchrun.split(), "-m", "narrowgauge", "train", TEXT, *options.split()],
        cwd=tmp_path,
        env=os.environ | {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 ranks --expert-parallel 2") == 1
    assert os.listdir(out.parent) == ["001"]
    assert sorted(os.listdir(out)) == [
        "checkpoint-shards-2",
        "checkpoint.safetensors",
        "loss.png",
        "metrics.json",
    ]

    names = sorted(os.listdir(out / "checkpoint-shards-2"))
    assert len(names) == 3
    # A refusal need not wait for CUDA to start.
    resume = partial(launch, 1, "--resume", "--out", copy, "--device", "cpu")
    for name in names:
        file = shutil.copytree(out, copy, dirs_exist_ok=True) / "checkpoint-shards-2" / name
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
        assert_refused(resume(), f"{name} does not match its checksum")
    file.unlink()
    assert_refused(resume(), f"cannot read {file}: No such file")


def test_an_index_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(index := pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match="not a narrowgauge checkpoint"):
        read_shards(tmp_path, {".metadata": zlib.crc32(index)}, None, Ranks())
    assert not (tmp_path / "made").exists()
