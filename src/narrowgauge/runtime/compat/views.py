"""Giving a result its shape without making it a view.

FSDP2 hooks a module's results, and a view loses its hooks to an in-place operation such as `out += x`.
"""

from narrowgauge.runtime.compat.lookup import optional

# (result, shape), as `torch.matmul` ends. Autograd does not know that the two share memory, so the result
# must be a new tensor that nothing else holds or has saved for backward.
reshape_result = optional(
    "torch:ops.aten._unsafe_view",
    instead=lambda result, shape: result.view(shape).clone(),
    cost="each layer's result is copied once more",
)
