"""Each rank holds a float32 signal. All return the spectrum of the signals' sum, and the number of ranks."""

import torch
import torch.distributed as dist


def reference(x):
    total = x.clone()
    dist.all_reduce(total)
    return {"spectrum": torch.fft.rfft(total.cpu()), "ranks": dist.get_world_size()}


def inputs(draw):
    return (draw.normal(draw.pick(tiny=64, realistic=2**20), dtype=torch.float32),)


def solution(x):
    spectrum = torch.fft.rfft(x.cpu()).to(x.device)
    dist.all_reduce(torch.view_as_real(spectrum))
    return {"spectrum": spectrum.cpu(), "ranks": dist.get_world_size()}
