"""Files as people write and save them, and files that go wrong."""

import os
import runpy
import shutil
import textwrap
import types

import pytest

from narrowgauge.suite import catalog, sources
from support.judging import FILES, expect, is_running, judge, write
from support.offline import in_compiler_process
from support.workers import sharing

pytestmark = sharing("judge", part="files")


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.gpu)])
def test_a_triton_file_on_peer_pointers(ranks):
    report = judge(1, FILES / "1_allreduce_triton.py", alone=True, ranks=ranks)
    expect(report, "passed", "library collectives: none", "wire bytes: unobserved")


@pytest.mark.gpu
def test_a_cuda_file_on_peer_pointers():
    if not all(map(shutil.which, ("nvcc", "ninja"))):
        pytest.skip("needs nvcc and ninja")
    report = judge(1, FILES / "1_allreduce_cuda.py", alone=True, timeout=600)
    expect(report, "passed", "library collectives: none", "wire bytes: unobserved")


def compile_signals():
    import sys

    import triton
    from triton.backends.compiler import GPUTarget

    from narrowgauge.suite import utils

    sys.modules["utils"] = utils
    constants = {"RANK": 1, "RANKS": 3}
    signature = {"pads": "i64", "words": "*u32", "RANK": "constexpr", "RANKS": "constexpr"}
    source = triton.compiler.ASTSource(runpy.run_path(FILES / "signals.py")["meet"], signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def compile_both(path):
    return compile_signals(), compile_copy(path)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """In one process, since each takes seconds to start."""
    (path := tmp_path_factory.mktemp("kernel") / "é.py").write_text(_KERNEL)
    return in_compiler_process(compile_both, path)


def test_the_triton_helpers_compile_for_hopper(compiled):
    ptx, _ = compiled
    for order in ("release", "acquire", "relaxed"):
        assert ptx.count(f"atom.{order}.sys.global.cas") == 2, order


_KERNEL = """\
import narrowgauge as ng, torch, triton, triton.language as tl

@triton.jit
def copy(x, out, count):  # café
    index = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + index, tl.load(x + index, index < count), index < count)

def solution(x):
    total, out = ng.suite.problem(1).reference(x), torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), 2048),)](total, out, x.numel())
    return out
"""


@pytest.mark.parametrize(
    "content",
    [
        _KERNEL.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# -*- coding: latin-1 -*-\n{_KERNEL}".encode("latin-1"),
        f"Run it with:\n```sh\nls\n```\nHere it is.\n```python\n{_KERNEL}```\nIt's fast!".encode(),
    ],
    ids=["BOM and CRLF", "latin-1", "fenced"],
)
def test_a_file_as_it_was_saved(content, tmp_path):
    (path := tmp_path / "my first try é.py").write_bytes(content)
    expect(judge(1, path), "passed")
    assert list(tmp_path.iterdir()) == [path]


def compile_copy(path):
    import triton
    from triton.backends.compiler import GPUTarget

    os.environ.pop("TRITON_DISABLE_LINE_INFO")
    os.environ["TRITON_CACHE_DIR"] = str(path.parent)
    source = triton.compiler.ASTSource(
        sources.load(path).copy, {"x": "*bf16", "out": "*bf16", "count": "i32"}
    )
    return triton.compile(source, GPUTarget("cuda", 90, 32)).name


def test_a_kernel_compiles_whatever_its_files_name(compiled):
    assert compiled[1] == "copy"


@pytest.mark.parametrize("indent", ["   ", "\t", " " * 8])
def test_a_fence_may_be_indented(indent):
    block = textwrap.indent(f"```python\n{_KERNEL}```\n", indent)
    assert sources.unfenced(f"1. The file:\n{block}2. Run it.\n".encode()) == _KERNEL.encode()


def test_a_problem_in_the_package_may_have_its_own_solution():
    module = types.ModuleType("narrowgauge.suite.problems.p900_mine")
    module.__file__, problem = "p900_mine.py", catalog.Problem(900, "mine", module)
    with pytest.raises(AttributeError, match="defines no `solution`"):
        _ = problem.solution
    module.solution = abs
    assert problem.solution is abs


_STRAYS = """
def note(pid):
    open(os.path.join(os.path.dirname(__file__), f"{pid}.pid"), "w").close()

note(os.getpid())
note(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
"""
_ON_RANK_1 = "def solution(x):\n    if RANK == 1:\n        {}\n    return reference(x)"
_BAD = {
    "lacks solution": ("solution = 3", "no_solution", None, "`solution`"),
    "raises on import": ("solution = 1 / (RANK - 1) and reference", "raised", 1, "in the import"),
    "raises": (_ON_RANK_1.format("raise KeyError('lost')"), "raised", 1, "candidate.py"),
    "destroys the group": (
        "def solution(x):\n    out = reference(x)\n    dist.destroy_process_group()\n    return out",
        "raised",
        None,
        "process group was destroyed by the end of call 1",
    ),
    "destroys the group on one rank": (
        _ON_RANK_1.format("dist.destroy_process_group()"),
        "raised",
        1,
        "process group was destroyed by the end of call 1",
    ),
    "exits": (_ON_RANK_1.format("sys.exit(0)"), "raised", 1, "SystemExit"),
    "exits at once": (_ON_RANK_1.format("os._exit(0)"), "crashed", 1, "status 0"),
    "crashes": (
        _ON_RANK_1.format("print('CUDA error'); os.kill(os.getpid(), 11)"),
        "crashed",
        1,
        "signal 11",
    ),
    "hangs": (_ON_RANK_1.format("while True: print('x' * 999)"), "timed_out", 1, "candidate.py"),
}


@pytest.mark.parametrize("name", _BAD)
def test_a_bad_file_has_a_status_and_leaves_no_process(name, tmp_path):
    source, status, rank, words = _BAD[name]
    report = judge(1, write(tmp_path, _STRAYS + source), alone=True, timeout=4 if name == "hangs" else 60)
    expect(report, status, words)
    assert report["rank"] in ((0, 1) if rank is None else (rank,))
    assert report["message"].startswith(f"rank {report['rank']}")
    assert sum(map(len, report["output"].values())) < 5000
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert len(pids) >= 2
    assert not any(map(is_running, pids))


def test_a_rank_that_dies_slowly_is_blamed_and_not_the_peer_that_noticed(tmp_path):
    # As when the driver takes its time to free a dead rank's GPU.
    source = """
        import ctypes, pathlib, threading

        def solution(x):
            pid = torch.tensor(os.getpid(), device=x.device)
            dist.broadcast(pid, 1)
            if RANK == 1:
                threading.Timer(1, os._exit, [7]).start()
                ctypes.CDLL(None).pthread_exit(None)
            while ") Z " not in pathlib.Path(f"/proc/{int(pid)}/stat").read_text():
                time.sleep(0.01)
            raise RuntimeError("Connection closed by peer")
    """
    expect(judge(1, write(tmp_path, source), alone=True), "crashed", "rank 1 exited with status 7")


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (None, "missing_file"),
        (b"def solution(:", "syntax_error"),
        (b"\xff\0", "syntax_error"),
        (b"", "no_solution"),
    ],
)
def test_a_file_that_cannot_be_imported(content, status, tmp_path):
    if content is not None:
        (tmp_path / "it.py").write_bytes(content)
    expect(judge(1, tmp_path / "it.py", alone=True), status, "it.py", "rank ")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_a_file_in_a_wide_encoding_is_told_so(encoding, tmp_path):
    (path := tmp_path / "7_wide.py").write_text(_KERNEL, encoding=encoding)
    expect(judge(1, path, alone=True), "syntax_error", "7_wide.py holds NUL bytes", "UTF-16", "as UTF-8")
    with pytest.raises(ValueError, match=r"7_wide\.py holds .* UTF-16"):
        catalog.problem(path)


def test_an_imported_file_in_a_wide_encoding_is_told_so(tmp_path):
    (tmp_path / "wide.py").write_text(_KERNEL, encoding="utf-16")
    expect(judge(1, write(tmp_path, "from wide import solution"), alone=True), "raised", "imported", "UTF-16")


def test_what_is_printed_is_plain_and_capped(tmp_path):
    source = r"""
        print("\x1b[2Jfirst\rline"); os.write(2, b"\xff" + b"x" * 10**6); print("last")
        solution = reference
    """
    report = judge(1, write(tmp_path, source))
    expect(report, "passed", r"\x1b[2Jfirst\rline", "bytes left out", "xlast")
    assert [len(text) < 5000 for text in report["output"].values()] == [True, True]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("def reference(x): ...", "bad_problem", "`inputs`"),
        ("reference = inputs = print", "no_solution", "--solution"),
        (
            "solution = abs\ninputs = lambda draw: (1,)\nreference = len",
            "bad_problem",
            "the problem's reference",
        ),
        (
            "import os\nsolution = abs\ninputs = lambda draw: (1,)\nreference = lambda x: os.abort()",
            "bad_problem",
            "signal 6",
        ),
    ],
)
def test_a_bad_problem_is_not_the_solutions_fault(source, status, words, tmp_path):
    (path := tmp_path / "7_mine.py").write_text(source)
    expect(judge(path), status, words)


def test_a_problem_may_refuse_a_number_of_ranks():
    expect(judge(31, ranks=3), "refused_ranks", "divide the 8 experts")
