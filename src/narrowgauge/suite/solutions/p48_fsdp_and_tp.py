"""The last GEMM sends its tiles as they finish."""

from torch import Tensor

from narrowgauge import fused
from narrowgauge.suite.grids import grid
from narrowgauge.suite.solutions._expert_mlp import swiglu
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x_local: Tensor, W1_shard: Tensor, W2_shard: Tensor, W3_shard: Tensor, n_tp: int, n_fsdp: int
) -> Tensor:
    tensor, fsdp = map(Kernels, grid(n_tp))
    hidden = swiglu([x_local @ fsdp.join(shard) for shard in (W1_shard, W2_shard)])
    W3 = fsdp.join(W3_shard, 1)
    return hidden @ W3 if tensor.size == 1 else fused.matmul_all_reduce(hidden, W3, group=tensor.group)
