"""What a grouped GEMM is asked to do, in the one form that every back end takes."""

from typing import NamedTuple

from torch import Tensor

from narrowgauge.core.groups import RowBlocks
from narrowgauge.core.operand import Operand
from narrowgauge.quant.frozen import Frozen


class Streamed(NamedTuple):
    """A right operand that is not cast: (groups, N, K) weights as they are stored. `few_rows` takes it."""

    weight: Tensor | Frozen


class LowRank(NamedTuple):
    """`left[rows of g] @ right[g].T`, as LoRA adds. Both are bfloat16, with dense rows of 8 n elements."""

    left: Tensor  # (M, r)
    right: Tensor  # (groups, N, r)

    def arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """A Triton kernel's `low_left, low_right, stride_low_group, rank`."""
        return self.left, self.right, self.right.stride(0), self.left.shape[1]


class Epilogue(NamedTuple):
    """`acc * row_scale * group_scale + bias * bias_scale + low_rank`, in float32. The scales are dense."""

    bias: Tensor | None = None  # (groups, N)
    bias_scale: Tensor | None = None  # (M,)
    row_scale: Tensor | None = None  # (M,), with bfloat16 operands only
    group_scale: Tensor | None = None  # (groups,), likewise
    low_rank: LowRank | None = None


class Gemm(NamedTuple):
    """`a @ b.T`, accumulated in float32. `out` may be a slice of a dense tensor, and says what is grouped.

    M-grouped, into (M, N):           out[rows of g] = a[rows of g] @ b[g].T, and zeros in the tail
    K-grouped, into (groups, M, N):   out[g] = a[:, rows of g] @ b[:, rows of g].T

    With blockwise operands, the matrices of a K-grouped `out` may be column-major.
    """

    a: Operand
    b: Operand
    blocks: RowBlocks
    out: Tensor
    epilogue: Epilogue

    @property
    def is_k_grouped(self) -> bool:
        return self.out.dim() == 3
