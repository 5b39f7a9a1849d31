"""What the data-parallel steps share."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from narrowgauge import comm, optim
from narrowgauge.suite.problems._zero import flatten, unflatten


def train(
    average_own_slice: Callable[[Tensor], Tensor],
    batch: tuple[Tensor, Tensor],
    parameters: Sequence[Tensor],
    moments: tuple[Tensor, Tensor],
    settings: tuple[float, float, float, float, int],
) -> tuple[Tensor, ...]:
    (lr, beta1, beta2, eps, step), rank = settings, dist.get_rank()
    count = sum(parameter.numel() for parameter in parameters)
    theta = comm.broadcast(flatten(parameters) if rank == 0 else parameters[0].new_empty(count))
    gradient = torch.empty_like(theta)
    differentiate(*batch, unflatten(theta, parameters), unflatten(gradient, parameters))
    own = theta.chunk(dist.get_world_size())[rank]
    theta, _, m, v = optim.adam_all_gather(
        own, average_own_slice(gradient), *moments, step=step, lr=lr, betas=(beta1, beta2), eps=eps
    )
    return *unflatten(theta, parameters), m, v


def differentiate(X: Tensor, y: Tensor, parameters: list[Tensor], out: list[Tensor]) -> None:
    """Straight into the buffer that is sent, which autograd's gradients would have to be copied to."""
    W1, b1, W2, b2 = parameters
    hidden = torch.addmm(b1, X, W1.T).relu_()
    d_out = torch.addmm(b2, hidden, W2.T).sub_(y).mul_(2 / y.numel())
    d_hidden = torch.ops.aten.threshold_backward(d_out @ W2, hidden, 0)
    torch.mm(d_hidden.T, X, out=out[0])
    torch.sum(d_hidden, 0, out=out[1])
    torch.mm(d_out.T, hidden, out=out[2])
    torch.sum(d_out, 0, out=out[3])


def update(
    state: Sequence[Tensor], g: Tensor, settings: tuple[float, float, float, float, int], decay: float
) -> None:
    """AdamW in one pass, in place on theta, m and v."""
    theta, m, v = state
    lr, beta1, beta2, eps, step = settings
    # torch counts the step itself.
    steps = [g.new_full((), step - 1, dtype=torch.float32)]
    adamw(
        [theta],
        [g],
        [m],
        [v],
        [],
        steps,
        fused=True,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=decay,
        eps=eps,
        maximize=False,
    )
