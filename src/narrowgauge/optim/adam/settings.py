"""The numbers of an Adam step, for the reference and the kernel alike."""

from typing import NamedTuple

from torch import Tensor


class Settings(NamedTuple):
    step: float | Tensor
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
