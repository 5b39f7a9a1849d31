from torch import Tensor

from narrowgauge import comm
from narrowgauge.suite.problems._delayed_scaling import cast, pack, unpack
from narrowgauge.suite.solutions._transport import kernels_for


def solution(flat_param_shard: Tensor, amax_history: Tensor) -> tuple[Tensor, Tensor]:
    if (transport := kernels_for(flat_param_shard)) is not None:
        from narrowgauge.suite.solutions import _fp8_exchange

        return _fp8_exchange.exchange(transport, flat_param_shard, amax_history, reduces=False)
    codes, scale, history = cast(flat_param_shard, amax_history)
    received = comm.all_gather(pack(codes[None], scale))
    return unpack(received).flatten().to(flat_param_shard.dtype), history
