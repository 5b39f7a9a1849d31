"""Only u and its convolution cross, since the gates are local. A group's filter is transformed once."""

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.suite.problems.p72_hyena_forward_cp import gather_sequence, scatter_sequence
from narrowgauge.suite.solutions._link import Kernels


def solution(
    x1_seq: Tensor,
    x2_seq: Tensor,
    v_seq: Tensor,
    h: Tensor,
    conv_bias: Tensor,
    num_groups: int,
    group_dim: int,
    group: dist.ProcessGroup | None = None,
    with_zigzag_splitting: bool = True,
) -> Tensor:
    link, own = Kernels(group), x2_seq * v_seq
    u = gather_sequence(link, own, with_zigzag_splitting)
    length = u.shape[2]
    padded = u.new_empty((*u.shape[:2], 2 * length), dtype=torch.float32)
    padded[..., :length] = u
    padded[..., length:] = 0
    # The filter takes the transform's normalization, which would be one more pass over the signal.
    taps = torch.fft.rfft(h.chunk(link.size)[link.rank][:, :length].float(), 2 * length, norm="forward")
    spectrum = torch.fft.rfft(padded).unflatten(1, (-1, group_dim)).mul_(taps[:, None]).flatten(1, 2)
    y = torch.fft.irfft(spectrum, norm="forward")[..., :length].to(u.dtype)
    y = scatter_sequence(link, y, with_zigzag_splitting).addcmul_(conv_bias[:, None], own)
    return y.mul_(x1_seq).mT.contiguous()
