"""The description of a collective, and the tag by which ranks detect mismatched calls."""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch


class Operation(NamedTuple):
    """How error messages name a kind of call."""

    name: str
    agreed: str = "shapes, options, symmetric tensors"  # what its tag's hash covers
    shows_dtype: bool = True  # False if the tag's dtype is that of an inner message, not the user's


# Errors give this name to a call that is none of the library's.
OWN_KERNEL = "a kernel of its own"
_FOR_EXPERTS = (
    "numbers of experts, top_k, widths, dtypes, recipes, capacities, chunks, inputs that require gradients"
)
# A tag is 5 bits of operation, 5 of dtype and 37 of a hash of all else. Users' own tags have no name.
# Higher layers' operations are listed too: every rank must number them alike, whatever it has imported.
_OPERATIONS = (
    Operation(OWN_KERNEL),
    Operation("all_reduce"),
    Operation("all_gather"),
    Operation("reduce_scatter"),
    Operation("all_to_all"),
    Operation("all_to_all_v"),
    Operation("broadcast"),
    Operation("start_all_gather"),
    Operation("all_gather_matmul"),
    Operation("matmul_reduce_scatter"),
    Operation("matmul_all_reduce"),
    Operation("all_reduce_bias"),
    Operation("all_reduce_rms_norm"),
    Operation("moe.dispatch", _FOR_EXPERTS, shows_dtype=False),
    Operation("moe.combine", _FOR_EXPERTS, shows_dtype=False),
    Operation("reduce_scatter_rms_norm"),
    Operation("adam_all_gather"),
    Operation("all_gather_v"),
    Operation("ring_shift"),
)
_NUMBERS = {operation.name: number for number, operation in enumerate(_OPERATIONS)}
HASH_BITS = 37
REDUCIBLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)
_NAMED_DTYPES = (None, *REDUCIBLE, torch.uint8, torch.int8, torch.bool, torch.float8_e4m3fn)
OPS = ("sum", "avg", "max", "min")


class Call(NamedTuple):
    """A dense collective. Each rank's input may be split along one dimension, into a chunk for each rank.

    What a rank receives is then concatenated along a dimension, or reduced, or taken from one rank alone.
    """

    scatter_dim: int | None = None
    gather_dim: int | None = None
    op: str | None = None
    src: int | None = None
    wire: str | None = None
    about: Hashable = None  # anything else that ranks must agree on
    part_of: str | None = None  # the operation that errors should name instead

    @property
    def name(self) -> str:
        if self.part_of is not None:
            return self.part_of
        if self.gather_dim is not None:
            return "all_gather" if self.scatter_dim is None else "all_to_all"
        if self.src is not None:
            return "broadcast"
        return "all_reduce" if self.scatter_dim is None else "reduce_scatter"

    def chunk_shape(self, shape: Sequence[int], ranks: int) -> list[int]:
        return [size // ranks if dim == self.scatter_dim else size for dim, size in enumerate(shape)]

    def result_shape(self, shape: Sequence[int], ranks: int) -> list[int]:
        chunk = self.chunk_shape(shape, ranks)
        return [size * ranks if dim == self.gather_dim else size for dim, size in enumerate(chunk)]


class Ragged(NamedTuple):
    """A collective whose messages are runs of rows."""

    name: str = "all_to_all_v"
    wire: str | None = None
    shift: int = 0  # a ring's, on which ranks must agree

    @property
    def gathers(self) -> bool:
        """Every message starts at the first row, and not where the one before it ends."""
        return self.name == "all_gather_v"


@functools.lru_cache(maxsize=4096)
def make_tag(name: str, dtype: torch.dtype, *others: Hashable) -> int:
    digest = hashlib.blake2b(repr((dtype, others)).encode(), digest_size=8).digest()
    label = _NUMBERS[name] << 5 | (_NAMED_DTYPES.index(dtype) if dtype in _NAMED_DTYPES else 0)
    return label << HASH_BITS | int.from_bytes(digest) % 2**HASH_BITS


def describe(label: int) -> Operation:
    """From the bits of a tag above its hash. The name includes the dtype."""
    operation, dtype = _OPERATIONS[label >> 5], _NAMED_DTYPES[label & 31]
    if dtype is None or not operation.shows_dtype:
        return operation
    return operation._replace(name=f"{operation.name} of {dtype}")
