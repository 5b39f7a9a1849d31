"""The doctor on several ranks: processes on gloo, which share the GPU if there is one."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from narrowgauge.doctor.checks import CHECKS, find_difference
from support import doctor_faults
from support.ranks import fork_server
from support.workers import sharing

pytestmark = [sharing("doctor"), pytest.mark.long]

ON_GPU = torch.cuda.is_available()
FIRST = "symmetric memory" if ON_GPU else "torch.distributed"
SHARING = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
ALL_PASSED = f"{len(CHECKS)} of {len(CHECKS)} checks passed"
PATIENCE = 600


def torchrun(folder, *program):
    options = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *options.split(), *program]
    return subprocess.run(
        command, cwd=folder, env=os.environ | SHARING, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.fixture
def launch(tmp_path):
    """Start ranks as torchrun does, without its imports. Returns their statuses and outputs."""
    context = fork_server()
    processes = []

    def run(size, *arguments, started=None):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= SHARING | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        for rank in (ranks := started or range(size)):
            environment = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            processes.append(
                context.Process(target=doctor_faults.run_forked, args=(environment, tmp_path, *arguments))
            )
            processes[-1].start()
        for process in processes:
            process.join(PATIENCE)
        outputs = [(tmp_path / f"output.{rank}").read_text() for rank in ranks]
        assert not any(outputs[1:])
        return [process.exitcode for process in processes], outputs[0]

    yield run
    for process in processes:
        process.kill()


def failures(output):
    return re.findall(r"^FAILED: (.*)", output, re.MULTILINE)


def test_under_torchrun_every_check_passes_and_the_transports_are_named(tmp_path):
    done = torchrun(tmp_path, "-m", "narrowgauge", "doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    symmetric = ALL_PASSED if ON_GPU else "not used, because cpu is not an NVIDIA GPU"
    assert done.stdout.endswith(f"\nsymmetric memory: {symmetric}\ntorch.distributed: {ALL_PASSED}\n")
    assert done.stdout.count("Checking 2 ranks") == 1


def test_under_torchrun_each_fault_is_named_and_hides_no_other(tmp_path):
    done = torchrun(tmp_path, doctor_faults.__file__, "one_of_each")
    assert done.returncode != 0
    expected = {
        "all_to_all": r"rank 1: the result is wrong in 1 of [\d,]+ blocks: at \[5, 7\] it is",
        "reduce_scatter": r"rank 1: died of signal 11 .* under _reduce_scatter \(checks.py",
        "broadcast": "ranks 0-1, as above",
        "all_gather": "rank 0: OutOfMemoryError in run_out_of_memory .*: no room",
        "moe.experts, forward and backward": "ranks 0-1, as above",
        "all_reduce_bias": "rank 1 died or stopped answering, so nothing more was checked",
    }
    assert len(failures(done.stdout)) == len(expected), done.stdout + done.stderr
    for line, (check, pattern) in zip(failures(done.stdout), expected.items(), strict=True):
        assert re.match(f"{check}, on {FIRST}: {pattern}", line), done.stdout
    assert re.search(r"rank 1: did not finish .* in hang_with_the_gil \(doctor_faults.py:\d+\)", done.stdout)
    assert "rank 1: the gradient of x is wrong" in done.stdout
    assert re.search(r"all_reduce +passed", done.stdout)


def test_the_kernels_pass_on_symmetric_memory(launch, tmp_path):
    statuses, output = launch(2, "kernels")
    assert statuses == [0, 0], output
    assert output.endswith(f"\nsymmetric memory: {ALL_PASSED}\ntorch.distributed: {ALL_PASSED}\n")
    assert "forced by the reference back end" in output
    launched = {name.partition("_")[2] for name in (tmp_path / "kernels.0").read_text().split()}
    assert launched >= {"reduce", "gather", "ragged_all_to_all", "barrier", "gemm_reduce", "reduce_norm"}
    assert launched >= {"dispatch", "combine"}


def test_each_node_is_checked_on_its_own_transport_and_all_on_torch_distributed(launch):
    statuses, output = launch(4, "two_nodes")
    assert statuses == [0] * 4, output
    assert "ranks 0-1: among the node's 2 ranks" in output
    assert "ranks 2-3: there is no NVLink" in output
    assert "ranks 0-3: among all 4 ranks, as they choose by themselves" in output
    assert "symmetric memory: 1 of 1 checks passed; not used by ranks 2-3" in output


def test_a_transport_that_cannot_start_does_not_hide_the_other(launch):
    statuses, output = launch(2, "broken_symmetric_memory")
    assert statuses == [1, 1]
    assert failures(output) == ["transport, on symmetric memory: rank 1: died with status 7"]
    assert "symmetric memory: 0 of 1 checks passed, and 1 did not run, because it did not start" in output
    assert "torch.distributed: 1 of 1 checks passed" in output


def test_a_kernel_that_waits_in_vain_names_the_rank_and_the_checks_go_on(launch):
    statuses, output = launch(2, "spinning_kernel")
    assert statuses == [1, 1]
    (failure,) = failures(output)
    assert re.match("start_all_gather, on symmetric memory: rank 0: .* rank 1 of the group did not", failure)
    assert "rank 1: had not finished, in hang_with_the_gil" in output
    assert "symmetric memory: 1 of 2 checks passed\ntorch.distributed: 2 of 2 checks passed" in output


def test_a_transport_that_keeps_hanging_is_given_up(launch):
    statuses, output = launch(2, "dead_link")
    assert statuses == [1, 1]
    assert f"{FIRST}: 0 of 4 checks passed, and 1 did not run, because 3 in a row timed out" in output


def test_a_hang_in_torch_distributed_itself_ends_the_checks(launch):
    statuses, output = launch(2, "hung_process_group")
    assert statuses == [1, 1]
    assert [line.partition(":")[0] for line in failures(output)] == ["process group"]
    assert "checks passed" not in output


@pytest.mark.parametrize(("started", "absent"), [([0], "ranks 1-2"), ([1], "ranks 0, 2")])
def test_ranks_that_never_start_are_named(started, absent, launch):
    statuses, output = launch(3, "nothing", "--timeout", "1", started=started)
    assert statuses == [1]
    assert failures(output) == [f"start-up: {absent} never arrived, so nothing more was checked"]


def test_a_signal_to_one_rank_ends_all(launch):
    statuses, output = launch(2, "signalled")
    assert statuses == [1, 1]
    assert failures(output) == [
        f"all_reduce, small, on {FIRST}: rank 1 got SIGTERM, so nothing more was checked"
    ]


def test_a_store_that_never_answers_is_given_up(launch, tmp_path):
    assert launch(2, "frozen_store", "--timeout", "1", started=[1])[0] == [1]
    assert "error: rank 1 cannot reach torchrun's store" in (tmp_path / "errors.1").read_text()


@pytest.mark.parametrize("timeout", ["0", "nan", "inf"])
def test_a_timeout_out_of_range_is_refused(timeout, command):
    status, _, errors = command("doctor", "--timeout", timeout)
    assert status == 1
    assert "--timeout must be from 1 to" in errors


def test_ranks_that_torchrun_did_not_start_are_told_so(command, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    status, _, errors = command("doctor")
    assert status == 1
    assert "start them all with torchrun" in errors


@given(st.integers(0, 299), st.integers(0, 76), st.sampled_from([torch.nan, torch.inf, -9.0]))
def test_one_bad_element_is_found_among_rounded_ones(row, column, value):
    expected = torch.randn(300, 77, generator=torch.Generator().manual_seed(0))
    actual = expected.to(torch.float8_e4m3fn).float()
    assert find_difference(actual, expected, 0.1) is None
    actual[row, column] = value
    assert f"1 of 181 blocks: at [{row}, {column}] it is {value:g}" in find_difference(actual, expected, 0.1)
