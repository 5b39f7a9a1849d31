"""Building a model from a checkpoint's matched tensors.

A parameter is put together on the host, by several threads that read straight into pinned memory, and crosses
in one copy. So the device holds nothing but finished parameters, and the host one of them.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedConfig
from transformers.utils.logging import tqdm

from narrowgauge.core.checkpoint_layouts import StoredWeight
from narrowgauge.core.errors import FLOAT_DTYPES
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.quantized import Quantized
from narrowgauge.core.tensor_files import StoredTensor
from narrowgauge.integrations.frozen import FrozenWeight, Packing, fields_as_bytes
from narrowgauge.integrations.transformers import freezing, layers
from narrowgauge.integrations.transformers.matching import Match, Stack

_READERS = 8


def read_model(
    skeleton: Any,
    config: PreTrainedConfig,
    match: Match,
    frozen: str | None,
    mesh: DeviceMesh | None,
    keywords: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """`from_pretrained`'s model and loading info, from a state dict whose values are read on demand."""
    if config.dtype is None:
        # As from_pretrained does, which would take it from the first tensor.
        dtypes = collections.Counter(
            each.dtype for each in match.others.values() if isinstance(each, StoredTensor)
        )
        config.dtype = max(FLOAT_DTYPES, key=lambda dtype: dtypes[dtype])
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    with ThreadPoolExecutor(_READERS) as pool:
        readers = {name: functools.partial(_read_plain, each) for name, each in match.others.items()}
        element_sizes, shards = {}, {}
        for name, stack in match.stacks.items():
            format, has_experts = stack.format, len(stack.shape) == 3
            if frozen is not None and has_experts and not (format and freezing.is_in_format(format, frozen)):
                format = freezing.FROZEN[frozen]
            if format is not None:
                packing = Packing(format, stack.shape)
                freezing.check_narrowable(name, packing)
                element_sizes[name] = packing.row_bytes / math.prod(stack.shape[1:])
                readers[name] = functools.partial(_read_frozen, stack, format, pool)
            if mesh is not None and has_experts:
                readers[name] = functools.partial(_read_nothing, shapes[name])
                shards[name] = functools.partial(_read_shard, stack, format, pool, mesh)
        model, info = type(skeleton).from_pretrained(
            None,
            config=config,
            state_dict={name: _Deferred(read) for name, read in readers.items()},
            quantization_config=freezing.FrozenConfig(element_sizes) if element_sizes else None,
            output_loading_info=True,
            **keywords,
        )
        # Not before: transformers reads in several threads, and making DTensors there crashes torch.
        for name in tqdm(shards, desc="Loading this rank's experts") if shards else ():
            setattr(*layers.owner_of(model, name), shards[name](model.get_parameter(name).dtype))
    for name, stack in match.stacks.items():
        # For `export`: the reciprocal of a reciprocal may differ in its last bit.
        if (given := _read_encode_scales(stack)) is not None:
            module, own = layers.owner_of(model, name)
            vars(module).setdefault("_narrowgauge_encode_scales", {})[own] = given
    vars(model.config).pop("quantization_config", None)
    # `save_pretrained` undoes these, and so writes the experts under the checkpoint's own names.
    model._weight_conversions = [*match.conversions]
    # With a quantizer, transformers 5.17 takes any shape that a conversion gives.
    for name, needed in shapes.items():
        if (shape := model.get_parameter_or_buffer(name).shape) != needed:
            raise ValueError(f"{name!r} must have shape {tuple(needed)} for this config; got {tuple(shape)}")
    return model, info


class _Deferred:
    """A value of `from_pretrained`'s state dict, which is read when transformers says where it goes.

    transformers treats each as a slice of a safetensors file: `value[...].to(device=, dtype=)`.
    """

    def __init__(self, read: Callable[[torch.device, torch.dtype], Tensor]) -> None:
        self._read = read

    def __getitem__(self, everything: object) -> "_Deferred":
        return self

    def to(self, *, device: torch.device | str | int, dtype: torch.dtype) -> Tensor:
        return self._read(torch.device(device), dtype)


def _read_plain(stored: StoredTensor | StoredWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(stored, StoredWeight):
        return Quantized(**stored.read_fields()).to(device).dequantize().to(dtype)
    return stored.read(pin_memory=device.type == "cuda").to(device).to(dtype)


def _read_frozen(
    stack: Stack, format: str, pool: Executor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    return nn.Parameter(_read(stack, stack, format, pool, device, dtype), requires_grad=False)


def _read_nothing(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Holds a parameter's place, and learns its dtype."""
    return torch.empty(shape, dtype=dtype, device="meta")


def _read_shard(
    stack: Stack, format: str | None, pool: Executor, mesh: DeviceMesh, dtype: torch.dtype
) -> Tensor:
    """This rank's experts, on its device, as a part of the whole stack."""
    count, rank = stack.shape[0] // mesh.size(), mesh.get_local_rank()
    shard = stack.experts(rank * count, (rank + 1) * count)
    own = _read(shard, stack, format, pool, torch.device(mesh.device_type), dtype)
    return nn.Parameter(DTensor.from_local(own, mesh, [Shard(0)]), requires_grad=format is None)


def _read_encode_scales(stack: Stack) -> Tensor | None:
    """(matrices, parts), if NVFP4's second scales are stored as what divides."""
    if not all(matrix.has_encode_scale for parts in stack.matrices for matrix in parts):
        return None
    stored: list[Any] = [matrix.decode_scale for parts in stack.matrices for matrix in parts]
    return torch.stack([each.read().float().reshape(()) for each in stored]).view(len(stack.matrices), -1)


def _read(
    stack: Stack, whole: Stack, format: str | None, pool: Executor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """In floats, or in `format`: the stored bytes if they are in it, and else narrowed on the device."""
    if format is None:
        floats = _read_floats(stack, pool, device).to(dtype)
        return floats.mT.contiguous() if stack.is_transposed else floats
    if format == stack.format:
        # All ranks must hold a stack alike.
        return _read_bytes(stack, _can_join(whole), pool, device, dtype)

    def matrices(start: int, stop: int) -> Tensor:
        some = stack.experts(start, stop)._replace(is_transposed=False)
        if stack.format is None:
            return _read_floats(some, pool, device)
        return _read_bytes(some, _can_join(some), pool, device, torch.float32).dequantize()

    return freezing.narrow(Packing(format, stack.shape, 1, stack.is_transposed), dtype, device, matrices)


def _read_floats(stack: Stack, pool: Executor, device: torch.device) -> Tensor:
    is_short = {matrix.data.dtype for parts in stack.matrices for matrix in parts} == {torch.bfloat16}
    dtype = torch.bfloat16 if is_short else torch.float32
    host = torch.empty(stack.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    places = host.view(len(host) * len(stack.matrices[0]), -1, host.shape[-1])
    _run(pool, StoredWeight.read_data_into, itertools.chain(*stack.matrices), places)
    return host.to(device)


def _can_join(stack: Stack) -> bool:
    """Whether each expert's gate and up make one matrix, with no value changed."""
    assert stack.format is not None
    first, spec = stack.matrices[0], FORMATS[stack.format]
    if len(first) > 1 and spec.has_tensor_scale:
        return all(gate.read_decode_scale() == up.read_decode_scale() for gate, up in stack.matrices)
    return len(first) == 1 or first[0].shape[0] % spec.height == 0


def _read_bytes(
    stack: Stack, is_joined: bool, pool: Executor, device: torch.device, dtype: torch.dtype
) -> FrozenWeight:
    assert stack.format is not None
    parts = len(stack.matrices[0])
    packing = Packing(stack.format, stack.shape, 1 if is_joined else parts, stack.is_transposed)
    host = FrozenWeight.empty(packing, dtype, "cpu", pin_memory=device.type == "cuda")
    for index, target in enumerate(host.parts):
        matrices = [
            matrix for own in stack.matrices for matrix in (own if is_joined else own[index : index + 1])
        ]
        data, scale = (
            field.view(len(matrices), -1, field.shape[-1]) for field in fields_as_bytes(target)[:2]
        )
        _run(pool, _read_matrix, matrices, data, scale)
        if target.decode_scale is not None:
            scales = [own[index].read_decode_scale().reshape(1) for own in stack.matrices]
            target.decode_scale.view(-1).copy_(torch.cat(scales))
    return host.to(device)  # type: ignore[return-value]


def _read_matrix(matrix: StoredWeight, data: Tensor, scale: Tensor) -> None:
    matrix.read_data_into(data)
    matrix.read_scale_into(scale)


def _run(pool: Executor, read: Callable[..., None], *arguments: Iterable[Any]) -> None:
    # The caller's tensors may have been made in inference mode, which a thread does not inherit.
    for _ in pool.map(torch.inference_mode()(read), *arguments):
        pass
