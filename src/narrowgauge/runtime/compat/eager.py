"""torch's private names for plain eager calls: whether one is traced, and cheap ways to check and allocate.

They are bound on import, so the hot path pays nothing for coming through here.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowgauge.runtime.compat.lookup import optional, required

_AS_OPS = "every call takes its custom op, which costs the host more time"
_UNCACHED = "repeated calls cost the host more time"


def _assume_traced(*_: Any) -> bool:
    return True


count_dispatch_modes = optional("torch._C:_len_torch_dispatch_stack", instead=_assume_traced, cost=_AS_OPS)
has_function_mode = optional(
    "torch._C:_is_torch_function_mode_enabled", instead=_assume_traced, cost=_UNCACHED
)
is_lazily_zero = optional("torch:Tensor._is_zerotensor", instead=_assume_traced, cost=_AS_OPS)
is_wrapped = optional(
    "torch._C:_functorch.is_functorch_wrapped_tensor",
    instead=lambda tensor: torch.func.debug_unwrap(tensor, recurse=False) is not tensor,
    cost="calls cost the host more time",
)
_are_transforms_active = optional(
    "torch._C:_are_functorch_transforms_active",
    instead=lambda: None,
    cost="a torch.func transform is noticed only by the tensors that it wraps",
)


def is_under_transform(tensors: Iterable[Tensor | None]) -> bool:
    if (answer := _are_transforms_active()) is None:
        return any(tensor is not None and is_wrapped(tensor) for tensor in tensors)
    return answer


def has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


without_modes = optional(
    "torch.utils._python_dispatch:_disable_current_modes",
    instead=contextlib.nullcontext,
    cost="a group's first call must be made outside torch.compile and selective checkpointing",
)


class _NeverMatches:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def check(self, *_: Tensor) -> bool:
        return False


_TensorGuards = optional("torch._C:_dynamo.guards.TensorGuards", instead=_NeverMatches, cost=_UNCACHED)


def guard_kinds(tensors: Sequence[Tensor]) -> Any:
    """What torch.compile guards with. It keeps no tensor, and its `check` takes as many, all different.

    That compares their types, devices, dtypes, ranks and need of gradients, and most of what else would
    change their dispatch: transforms, tracing and autocast.
    """
    anything = [[None] * tensor.dim() for tensor in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=anything, dynamic_dims_strides=anything)


current_gpu = optional(
    "torch._C:_cuda_getDevice", instead=torch.cuda.current_device, cost="each launch costs the host more time"
)
# (shape, strides, dtype), on the current GPU. Inductor's own code allocates so, past the dispatcher.
empty_on_gpu = optional(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    instead=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
    cost=_UNCACHED,
)
current_stream = optional(
    "torch._C:_cuda_getCurrentRawStream",
    instead=lambda gpu: torch.cuda.current_stream(gpu).cuda_stream,
    cost="each launch costs the host more time",
)
# It counts a tensor's writes. The substitute equals no earlier answer.
version_of = optional(
    "torch:Tensor._version.__get__", instead=lambda _: object(), cost="weights are cast again in every call"
)
# The tensor that it is a view of, or None.
base_of = optional(
    "torch:Tensor._base.__get__", instead=lambda _: None, cost="views of weights are cast in every call"
)


# It does nothing if the graph is retained.
release_saved_tensors = optional(
    "torch._C:_FunctionBase.maybe_clear_saved_tensors",
    instead=lambda ctx: None,
    cost="what a layer saved is freed only after its whole backward pass",
)


_top_saved_tensors_hooks = optional(
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    instead=lambda _: None,
    cost="both passes of a checkpoint compute what nothing reads",
)


def drops_saved_tensors() -> bool:
    """As in the first pass of `torch.utils.checkpoint`, unless a policy may keep an operation's results."""
    return _is_saving_through("_checkpoint_hook") and not count_dispatch_modes()


def is_recomputing() -> bool:
    """In the second pass of `torch.utils.checkpoint`, which stops once the last tensor is saved again."""
    return _is_saving_through("_recomputation_hook")


def _is_saving_through(hook: str) -> bool:
    if torch.compiler.is_compiling() or (hooks := _top_saved_tensors_hooks(False)) is None:
        return False
    name = getattr(hooks[0], "__module__", ""), getattr(hooks[0], "__qualname__", "").partition(".")[0]
    return name == ("torch.utils.checkpoint", hook)


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_async = optional(
    "torch:_assert_async", instead=_assert_now, cost='cast_weights("reuse") waits for the GPU'
)
sleep = optional(
    "torch.cuda:_sleep",
    instead=lambda cycles: None,
    cost="the GPU cannot be held back: the suite finds fewer races, and `bench comm` times the host too",
)
torch_newton_schulz = required(
    "torch.optim._muon:_zeropower_via_newtonschulz", cost="`bench muon` has no baseline"
)


def _one_by_one(method: Callable[..., Any]) -> Callable[..., list[Any]]:
    def each(tensors: Sequence[Tensor], other: Any, **options: Any) -> list[Any]:
        others: Iterable[Any] = other if isinstance(other, list | tuple) else [other] * len(tensors)
        return [method(tensor, own, **options) for tensor, own in zip(tensors, others, strict=True)]

    return each


def _norms(tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, **options) for tensor in tensors]


def _foreach(name: str, instead: Callable[..., Any]) -> Callable[..., Any]:
    """Newer releases have the public torch.foreach."""
    return optional(
        f"torch.foreach:{name}",
        f"torch:_foreach_{name}",
        instead=instead,
        cost="the optimizer launches a kernel for each tensor",
    )


foreach_copy_ = _foreach("copy_", _one_by_one(Tensor.copy_))
foreach_mul_ = _foreach("mul_", _one_by_one(Tensor.mul_))
foreach_norm = _foreach("norm", _norms)  # torch.foreach takes `ord` only as a keyword
