import torch.distributed as dist
from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems._delayed_scaling import cast, pack, unpack
from narrowgauge.suite.solutions._transport import kernels_for


def solution(flat_grads: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    if (transport := kernels_for(flat_grads)) is not None:
        from narrowgauge.suite.solutions import _fp8_exchange

        return _fp8_exchange.exchange(transport, flat_grads, amax_history, reduces=True)
    codes, scale, history = cast(flat_grads, amax_history)
    received = comm.all_to_all(pack(codes.view(dist.get_world_size(), -1), scale))
    return unpack(received).mean(0).to(flat_grads.dtype), history
