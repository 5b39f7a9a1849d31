"""Launch plans: repeating a function's allocations and launches without the Python that worked them out.

That Python takes longer than a mid-sized GEMM's kernels. So a call that comes again is traced with symbols
for its sizes, and later calls run what was written from the trace, whatever their number of tokens.
"""

from narrowgauge.runtime.plans.cache import forget, planned
from narrowgauge.runtime.plans.symbols import maximum, minimum
from narrowgauge.runtime.plans.tensors import is_temporary
from narrowgauge.runtime.plans.trace import Consumed, assume, opaque, refuse

__all__ = [
    "Consumed",
    "assume",
    "forget",
    "is_temporary",
    "maximum",
    "minimum",
    "opaque",
    "planned",
    "refuse",
]
