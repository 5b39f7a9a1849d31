"""Building a solution's CUDA source."""

import fcntl
import hashlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import cpp_extension

# What `load_inline` puts before CUDA source. Left to itself it also compiles torch's headers a second time.
_HEADERS = "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n"


def compile_cuda_extension(
    name: str,
    cuda_src: str,
    extra_cuda_cflags: list[str] | None = None,
    extra_include_paths: list[str] | None = None,
    extra_ldflags: list[str] | None = None,
) -> ModuleType:
    """The module that the source binds. One rank builds it; the others, and later runs, find it built."""
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    architectures = os.environ.setdefault("TORCH_CUDA_ARCH_LIST", f"{major}.{minor}")
    facts = (cuda_src, extra_cuda_cflags, extra_include_paths, extra_ldflags, architectures)
    digest = hashlib.sha256(
        repr((facts, torch.__file__, torch.__version__, sys.version)).encode()
    ).hexdigest()
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or cpp_extension.get_default_build_root()
    folder = Path(root, "narrowgauge", f"{name}-{digest[:16]}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # torch's own lock outlives a rank that is killed, and every later build would wait for it.
        (folder / "lock").unlink(missing_ok=True)
        return cpp_extension.load_inline(
            name,
            cpp_sources="",
            cuda_sources=_HEADERS + cuda_src,
            extra_cuda_cflags=["-O3", *(extra_cuda_cflags or [])],
            extra_include_paths=list(extra_include_paths or []),
            extra_ldflags=[*(extra_ldflags or []), *_runtime_flags(folder)],
            build_directory=str(folder),
            with_cuda=True,
            no_implicit_headers=True,
        )


def _runtime_flags(folder: Path) -> list[str]:
    """torch looks for libcudart.so beside nvcc. A wrapper or a wheel has none, so its own copy stands in."""
    if cpp_extension.CUDA_HOME is None or any(Path(cpp_extension.CUDA_HOME).glob("lib*/libcudart.so")):
        return []
    loaded = re.search(r"/.*/libcudart[^/]*\.so[.0-9]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    if loaded is None:
        return []
    (folder / "libcudart.so").unlink(missing_ok=True)
    (folder / "libcudart.so").symlink_to(loaded[0])
    # ninja runs in that folder.
    return ["-L."]
