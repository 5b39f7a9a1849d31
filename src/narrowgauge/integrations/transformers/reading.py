"""Reading matched weights onto a device.

A parameter is put together on the host, by several threads that read straight into pinned memory, and crosses
in one copy. So the device holds nothing but finished parameters, and the host one of them.
"""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor

from narrowgauge.core.checkpoint_layouts import StoredWeight
from narrowgauge.core.formats import FORMATS
from narrowgauge.core.quantized import Quantized
from narrowgauge.core.tensor_files import StoredTensor
from narrowgauge.integrations.frozen import FrozenWeight, Packing, fields_as_bytes
from narrowgauge.integrations.transformers import freezing
from narrowgauge.integrations.transformers.matching import Stack


class Deferred:
    """A value of `from_pretrained`'s state dict, which is read when transformers says where it goes.

    transformers treats each as a slice of a safetensors file: `value[...].to(device=, dtype=)`.
    """

    def __init__(self, read: Callable[[torch.device, torch.dtype], Tensor]) -> None:
        self._read = read

    def __getitem__(self, everything: Any) -> "Deferred":
        return self

    def to(self, *, device: Any, dtype: torch.dtype) -> Tensor:
        return self._read(torch.device(device), dtype)


def read_plain(stored: StoredTensor | StoredWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(stored, StoredWeight):
        return Quantized(**stored.read_fields()).to(device).dequantize().to(dtype)
    return stored.read(pin_memory=device.type == "cuda").to(device).to(dtype)


def read_frozen(
    stack: Stack, format: str, pool: Executor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """In `format`: the stored bytes if they are in it, and else narrowed on the device."""
    if format == stack.format:
        return FrozenWeight(_read_bytes(stack, pool, device, dtype))

    def matrices(start: int, stop: int) -> Tensor:
        some = Stack((stop - start, *stack.shape[1:]), stack.matrices[start:stop])
        if stack.format is None:
            return _read_floats(some, pool, device)
        return _read_bytes(some, pool, device, torch.float32).dequantize()

    return FrozenWeight(
        freezing.narrow(Packing(format, stack.shape, 1, stack.is_transposed), dtype, device, matrices)
    )


def _read_floats(stack: Stack, pool: Executor, device: torch.device) -> Tensor:
    is_short = {matrix.data.dtype for parts in stack.matrices for matrix in parts} == {torch.bfloat16}
    dtype = torch.bfloat16 if is_short else torch.float32
    host = torch.empty(stack.shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    places = host.view(len(host) * len(stack.matrices[0]), -1, host.shape[-1])
    _run(pool, StoredWeight.read_data_into, itertools.chain(*stack.matrices), places)
    return host.to(device)


def _read_bytes(stack: Stack, pool: Executor, device: torch.device, dtype: torch.dtype) -> FrozenWeight:
    assert stack.format is not None
    experts, parts, spec = len(stack.matrices), len(stack.matrices[0]), FORMATS[stack.format]
    is_joined = parts == 1 or stack.matrices[0][0].shape[0] % spec.height == 0
    if spec.has_tensor_scale:
        decode_scales = torch.tensor(
            [[matrix.read_decode_scale().item() for matrix in own] for own in stack.matrices],
            dtype=torch.float32,
            device="cpu",
        )
        is_joined = parts == 1 or bool((decode_scales == decode_scales[:, :1]).all())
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
            target.decode_scale.view(experts).copy_(decode_scales[:, index])
    return host.to(device)  # type: ignore[return-value]


def _read_matrix(matrix: StoredWeight, data: Tensor, scale: Tensor) -> None:
    matrix.read_data_into(data)
    matrix.read_scale_into(scale)


def _run(pool: Executor, read: Callable[..., None], *arguments: Iterable[Any]) -> None:
    # The caller's tensors may have been made in inference mode, which a thread does not inherit.
    for _ in pool.map(torch.inference_mode()(read), *arguments):
        pass
