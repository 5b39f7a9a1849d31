"""Train mixture-of-experts models in narrow number formats.

The names below are public. Of the submodules, only those that the manual shows are.
"""

from narrowgauge import comm, fused, moe, optim, suite, vocab
from narrowgauge.core.backend import backend
from narrowgauge.core.quantized import Quantized
from narrowgauge.gemm import grouped_mm, linear, scaled_grouped_mm, warm_up
from narrowgauge.gemm.syrk.api import syrk
from narrowgauge.quant import quantize

__version__ = "0.1.0"
__all__ = [
    "Quantized",
    "backend",
    "comm",
    "fused",
    "grouped_mm",
    "linear",
    "moe",
    "optim",
    "quantize",
    "scaled_grouped_mm",
    "suite",
    "syrk",
    "vocab",
    "warm_up",
]
