"""opcheck on the very calls that a public function makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def opcheck_calls(work):
    """Returns the names of our operators that `work()` called, in order."""
    calls = []

    def copy(tensor, is_backward):
        return tensor.detach().requires_grad_(tensor.requires_grad and not is_backward)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "narrowgauge":
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Watch():
        work()
    for op, arguments in calls:
        is_backward = op.name().endswith("_backward")
        torch.library.opcheck(op, tree_map_only(torch.Tensor, lambda x, b=is_backward: copy(x, b), arguments))
    return [op.name().partition("::")[2] for op, _ in calls]
