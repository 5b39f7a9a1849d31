"""A problem as a task for a model."""

import re
import tokenize
from pathlib import Path

from narrowgauge.suite.catalog import Entry

_RULES = """\
Write one Python file that defines `solution`. It takes the arguments of `reference` below, by position, \
and returns the same results sooner. It runs on {ranks} ranks of one machine, each a process with the \
default process group, on the arguments that `inputs` draws at the "{size}" size. It should work with \
other numbers of ranks and at the other size too. Allocate on the arguments' device.

Move data between ranks with your own {language} kernels on the peers' memory, not with torch.distributed's \
collectives, which are reported. With `import torch.distributed._symmetric_memory as symm_mem`:

- `buffer = symm_mem.empty(shape, dtype=..., device=...)` and \
`handle = symm_mem.rendezvous(buffer, torch.distributed.group.WORLD)` give memory that all ranks map. Both \
are slow and collective, so keep them in globals. The file is imported before the process group exists.
- `handle.buffer_ptrs` and `handle.signal_pad_ptrs` list every rank's addresses; \
`handle.buffer_ptrs_dev` and `handle.signal_pad_ptrs_dev` are the addresses of those lists on the \
device. A signal pad starts as zeros.
- `handle.get_buffer(rank, shape, dtype)` is a peer's buffer as a tensor, and `handle.barrier()` makes the \
ranks' current streams meet.
{helpers}

The judge calls `solution` many times, with new values at the same addresses, and with one rank late. If \
`RULES` has `varies`, the shapes change too.

- Floating-point outputs are compared with a float64 result, and may be about as far from it as the \
reference is. `RULES`, if there is one, changes that. Integers, shapes, dtypes and devices must match exactly.
- Leave the arguments unchanged, but for those that `RULES` has `in_place`. Return new tensors, never an \
argument or a buffer that a later call reuses.
- The results must be ready on the current stream.
- Where the statement says what must cross the link, send nothing wider.

Answer with the whole file in one fenced block of Python."""

_HELPERS = {
    "triton": """\
- `utils.triton_utils` has these Triton functions: \
`blockwise_barrier(signal_pad_ptrs, block_id, rank, world_size, sem)`, where blocks of the same number meet \
(`block_id=None` is the program's own, `sem` is "relaxed" or "acq_rel", and a pad serves 2304 / world_size \
blocks); `sync_threads()`, to put before and after it; `send_signal(addresses, sem)`, \
`wait_signal(addresses, sem)`, `get_flat_tid()` and `get_flat_bid()`.""",
    "cuda": """\
- `utils.cuda_helpers.compile_cuda_extension(name, cuda_src, extra_cuda_cflags=None)` builds CUDA source and \
returns its module. The source includes <torch/extension.h> and has its own \
`PYBIND11_MODULE(TORCH_EXTENSION_NAME, m)`.""",
}
_HELPER_IMPORT = re.compile(
    r"^from narrowgauge\.suite\.problems(?:\.(\w+) import| import (\([^)]*\)|.*))", re.M
)


def make_prompt(entry: Entry, statement: str, language: str, ranks: int, size: str) -> str:
    name = "CUDA" if language == "cuda" else "Triton"
    parts = [
        f"# Problem {entry.number}: {entry.name}",
        statement.strip(),
        "## The task",
        _RULES.format(ranks=ranks, size=size, language=name, helpers=_HELPERS[language]),
        "## The reference",
        "In `inputs`, `draw.pick` chooses by size, and `draw.normal` is bfloat16 by default.",
    ]
    parts += [f"{path.name}:\n\n{fenced(text, 'python')}" for path, text in read_sources(entry).items()]
    return "\n\n".join(parts) + "\n"


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def read_sources(entry: Entry) -> dict[Path, str]:
    """The problem's file, and those of the other problems and helpers that it imports."""
    folder, texts, pending = Path(__file__).with_name("problems"), dict[Path, str](), [entry.path]
    for path in pending:
        if path not in texts and path.is_file():
            with tokenize.open(path) as file:
                texts[path] = file.read()
            for imported in _HELPER_IMPORT.findall(texts[path]):
                pending += [folder / f"{name}.py" for name in re.findall(r"\w+", " ".join(imported))]
    return texts
