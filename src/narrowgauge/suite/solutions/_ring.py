"""The references' ring, on our collectives and on flash attention."""

from torch import Tensor

from narrowgauge.runtime.compat import attention
from narrowgauge.suite.problems._ring import Ring


class FlashRing(Ring):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, is_masked: bool) -> tuple[Tensor, Tensor]:
        if not attention.takes(q):
            return super().attend(q, k, v, is_masked)
        return attention.forward(q, k, v, self.scale_of(q), is_masked)

    def differentiate(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, is_masked: bool
    ) -> list[Tensor]:
        if not attention.takes(q):
            return super().differentiate(dout, q, k, v, out, lse, is_masked)
        return attention.backward(dout, q, k, v, out, lse, self.scale_of(q), is_masked)
