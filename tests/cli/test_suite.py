import contextlib
import functools
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from narrowgauge.cli import suite
from narrowgauge.suite.catalog import FAMILIES, own_files
from support.judging import FILES, is_running, shared_judge, together, wait_until, write
from support.workers import sharing

pytestmark = together


@pytest.fixture(autouse=True)
def _one_judge(monkeypatch):
    monkeypatch.setattr(suite, "Judge", lambda device: contextlib.nullcontext(shared_judge()))


def test_list_and_show(command):
    status, out, _ = command("suite", "list")
    want = [str(each) for family, numbers in FAMILIES.items() for each in (family, *numbers)]
    assert (status, [line if line in FAMILIES else line.split()[0] for line in out.splitlines()]) == (0, want)
    assert own_files()[7].read_text() in command("suite", "show", "7")[1]


@pytest.mark.parametrize(("language", "helper"), [("triton", "blockwise_barrier"), ("cuda", "cuda_helpers")])
@pytest.mark.parametrize(("number", "imported"), [(41, ["_zero", "_joins"]), (82, ["_vocabulary"])])
def test_a_prompt_holds_all_that_the_problem_imports(command, language, helper, number, imported):
    status, out, _ = command("suite", "prompt", str(number), "--language", language)
    assert status == 0
    assert helper in out
    for name in [own_files()[number].stem, *imported]:
        assert own_files()[number].with_stem(name).read_text() in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "88"], "a number from 1 to 87"),
        (["prompt", "31", "--ranks", "3"], "It can on 1, 2, 4, 8"),
        (["prompt", __file__], "NUMBER_name.py"),
        (["check", "all", "--solution", "it.py"], "needs one problem; got 87"),
        (["check", "1", "--json", "no/such.json"], "cannot write"),
    ],
)
def test_bad_arguments_get_one_line(command, arguments, words):
    status, out, error = command("suite", *arguments)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert words in error


def test_a_problem_that_has_no_family_is_listed(command, monkeypatch):
    monkeypatch.delitem(FAMILIES, "Ring attention")
    lines = command("suite", "list")[1].splitlines()
    assert [line.split()[0] for line in lines[-5:]] == ["Others", "54", "55", "56", "57"]


def test_all_ends_with_a_scoreboard(command, monkeypatch):
    files = {number: own_files()[number] for number in (1, 2, 46)}
    monkeypatch.setattr(suite.catalog, "own_files", lambda: files)
    status, out, _ = command("suite", "check", "all", "88")
    want = ["Collectives 2 of 2 passed", "Tensor parallelism 1 of 1 passed", "Others 0 of 1 passed; not 88"]
    assert (status, [" ".join(line.split()) for line in out.splitlines()[-4:-1]]) == (1, want)


def test_no_generator_starts_for_ranks_that_are_refused(command):
    options = ["--ranks", "3", "--generator", "touch asked", "--json", "out.json"]
    status, out, _ = command("suite", "solve", "31", *options)
    assert (status, Path("asked").exists(), "It can on 1, 2, 4, 8" in out) == (1, False, True)
    assert [each["status"] for each in json.loads(Path("out.json").read_text())["results"]] == [
        "refused_ranks"
    ]


def test_check_goes_on_after_a_failure(command):
    status, out, _ = command(
        "suite", "check", "88", "2", str(FILES / "100_spectrum.py"), "--json", "out.json"
    )
    document = json.loads(Path("out.json").read_text())
    assert (status, document["format"], document["version"]) == (1, "narrowgauge.suite.check", 1)
    assert [each["status"] for each in document["results"]] == ["unknown_problem", "passed", "passed"]
    assert f"seed {document['results'][1]['seed']}" in out
    assert "2 of 3 passed; not 88" in out


@pytest.mark.parametrize(
    ("arguments", "reports"), [(["check", "88", "1"], 2), (["solve", "1", "--generator", "true"], 1)]
)
def test_the_reports_are_written_though_nobody_reads_the_output(command, arguments, reports):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        command("suite", *arguments, "--json", "out.json")
    assert len(json.loads(Path("out.json").read_text())["results"]) == reports


def test_bench_passes_with_status_0(command):
    assert command("suite", "bench", "1", "--size", "tiny", "--json", "out.json")[0] == 0
    assert "geometric_mean" in json.loads(Path("out.json").read_text())


def test_solve_feeds_a_failure_back(command):
    right = "Sorry!\n```python\nimport narrowgauge\nsolution = narrowgauge.suite.problem(1).reference\n```"
    Path("right.md").write_text(right)
    generator = "tee -a asked | grep -c wrong_result >&2 && cat right.md || echo 'solution = abs'"
    status, out, _ = command("suite", "solve", "1", "--generator", generator, "--json", "out.json")
    results = json.loads(Path("out.json").read_text())["results"]
    assert (status, [each["status"] for each in results]) == (0, ["wrong_result", "passed"]), out
    assert "solution = abs" in Path("asked").read_text()
    assert Path("answers/1_allreduce_triton_2.py").read_text().startswith("import narrowgauge")


@pytest.mark.parametrize(
    ("generator", "words"),
    [
        ("echo no key >&2; exit 3", "no key"),
        ("true", "printed nothing"),
        ("sleep 600 & echo $! > pid; wait", "within 1 s"),
    ],
)
def test_a_generator_that_fails(command, generator, words):
    status, out, _ = command("suite", "solve", "1", "--generator", generator, "--generator-timeout", "1")
    assert status == 1
    assert "generator_failed" in out
    assert words in out
    if Path("pid").exists():
        wait_until(lambda: not is_running(Path("pid").read_text().strip()), 5)


def test_a_hang_up_ends_the_generator(command):
    # Should the command not heed it, this handler keeps the tests alive.
    previous = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        generator = "sleep 600 & echo $! > pid; sleep 0.1; kill -HUP $PPID; wait"
        status = command("suite", "solve", "1", "--generator", generator, "--generator-timeout", "5")[0]
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert status == 128 + signal.SIGHUP
    wait_until(lambda: not is_running(Path("pid").read_text().strip()), 5)


@sharing("judge", part="interrupts")
@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(n, marks=pytest.mark.gpu) for n in (signal.SIGINT, signal.SIGKILL))],
)
def test_an_interrupted_command_leaves_nothing(number, tmp_path):
    source = """
        def solution(x):
            stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
            facts = f"{os.environ['TMPDIR']} {os.getppid()} {os.getpid()} {stray.pid}"
            os.symlink(facts, f"{__file__}.{RANK}")
            time.sleep(600)
    """
    path = write(tmp_path, source)
    arguments = shlex.split("-m narrowgauge suite check 1 --device cpu --solution")
    # A shell's background jobs inherit an ignored SIGINT.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, *arguments, path], preexec_fn=heed) as process:
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 3 or process.poll() is not None)
        finally:
            process.send_signal(number)
    assert process.returncode != 0
    for rank in range(2):
        folder, *pids = str(Path(f"{path}.{rank}").readlink()).split()
        if number == signal.SIGKILL:
            wait_until(lambda pids=pids: not any(map(is_running, pids)), 30)
        assert not any(map(is_running, pids))
        assert not Path(folder).exists()
