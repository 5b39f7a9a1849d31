"""An all-reduce on peer pointers, written as ParallelKernelBench's CUDA solutions are."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem
from utils.cuda_helpers import compile_cuda_extension

CUDA_SRC = r"""
#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_bf16.h>

__global__ void add_up(const __nv_bfloat16* const* buffers, __nv_bfloat16* out, int64_t count, int ranks) {
    int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= count) return;
    float total = 0;
    for (int rank = 0; rank < ranks; ++rank) total += __bfloat162float(buffers[rank][index]);
    out[index] = __float2bfloat16(total);
}

void launch(int64_t buffers, torch::Tensor out, int ranks) {
    add_up<<<(out.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        reinterpret_cast<const __nv_bfloat16* const*>(buffers), static_cast<__nv_bfloat16*>(out.data_ptr()),
        out.numel(), ranks);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }
"""

extension = compile_cuda_extension("allreduce", CUDA_SRC)
_buffers = {}


def solution(tensor):
    if tensor.shape not in _buffers:
        buffer = symm_mem.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        _buffers[tensor.shape] = buffer, symm_mem.rendezvous(buffer, dist.group.WORLD)
    (buffer, handle), out = _buffers[tensor.shape], torch.empty_like(tensor)
    buffer.copy_(tensor)
    handle.barrier()
    extension.launch(handle.buffer_ptrs_dev, out, handle.world_size)
    handle.barrier()
    return out
