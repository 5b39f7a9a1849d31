from torch import Tensor

from narrowgauge import optim


def solution(
    grad_shard: Tensor,
    master_shard: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
) -> Tensor:
    return optim.adam_all_gather(
        master_shard, grad_shard, exp_avg, exp_avg_sq, step=step, lr=lr, betas=(beta1, beta2), eps=eps
    )[0]
