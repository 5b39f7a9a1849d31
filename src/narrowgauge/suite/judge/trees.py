"""Arguments and results: tensors inside tuples, lists, dicts and modules."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from narrowgauge.comm.views import as_flat
from narrowgauge.runtime.compat.dispatcher import awaited, dispatches_in_python


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, nn.Module):
        for name, tensor in (*tree.named_parameters(), *tree.named_buffers()):
            yield f"{path}.{name}", tensor
    elif isinstance(tree, Mapping | tuple | list):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{path}[{key!r}]")
    else:
        yield path, awaited(tree)


def tensors(tree: Any, path: str = "") -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(tree, path) if isinstance(leaf, Tensor)}


def clone(tree: Any, *, widen: bool = False) -> Any:
    """With `widen`, floating-point tensors of 16 bits or more become float64."""
    if isinstance(tree, Tensor):
        is_widened = widen and tree.itemsize > 1 and (tree.is_floating_point() or tree.is_complex())
        dtype = torch.promote_types(tree.dtype, torch.float64) if is_widened else tree.dtype
        return awaited(tree).detach().to(dtype, copy=True).requires_grad_(tree.requires_grad)
    if isinstance(tree, nn.Module):
        return copy.deepcopy(tree).double() if widen else copy.deepcopy(tree)
    if isinstance(tree, Mapping):
        return {key: clone(value, widen=widen) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        values = [clone(value, widen=widen) for value in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    return tree


def layout(tree: Any) -> list[Any]:
    """All but the tensors' values."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype
        return repr(leaf) if isinstance(leaf, int | float | str) else type(leaf)

    return [(name, describe(leaf)) for name, leaf in leaves(tree)]


def fit(tree: Any, source: Any) -> Any:
    """A tree for `refill` to fill from `source`. It keeps this one's tensors where their shapes are right."""
    if layout(tree) == layout(source):
        return tree
    if isinstance(source, tuple | list) and type(tree) is type(source) and len(tree) == len(source):
        return getattr(source, "_make", type(source))(map(fit, tree, source))
    return clone(source)


@torch.no_grad()
def refill(tree: Any, source: Any) -> None:
    for target, values in zip(tensors(tree).values(), tensors(source).values(), strict=True):
        target.copy_(values)


def first_change(tree: Any, snapshot: Any) -> str | None:
    """The path of a tensor whose bits differ; an empty one if more than values does."""
    if layout(tree) != layout(snapshot):
        return ""
    before = tensors(snapshot)
    return next((name for name, x in tensors(tree).items() if not same_bits(x, before[name])), None)


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and torch.equal(_bytes(a), _bytes(b))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether their storages do."""
    if not all(x.layout == torch.strided and x.numel() for x in (a, b)) or a.device != b.device:
        return False
    first, second = sorted((a.untyped_storage(), b.untyped_storage()), key=lambda each: each.data_ptr())
    return second.data_ptr() < first.data_ptr() + first.nbytes()


def is_plain(x: Tensor) -> bool:
    """Whether it has a shape and bytes of its own, unlike a wrapper of other tensors."""
    return not (x.is_nested or x.is_quantized or dispatches_in_python(x))


def _bytes(x: Tensor) -> Tensor:
    x = x.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return as_flat(x, torch.uint8)
