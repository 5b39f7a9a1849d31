"""NCCL and torch's own symmetric-memory operations, for ranks that each have a GPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from narrowgauge.bench.comm.worlds import Work
from narrowgauge.comm.control import member_of
from narrowgauge.runtime.compat.distributed import all_gather_single, reduce_scatter_single, symmetric_memory


def collective(name: str, x: Tensor) -> dict[str, Work]:
    works: dict[str, Work] = {"NCCL": lambda group: _nccl(name, x)}
    if name == "all_reduce" and _can_map() and dist.get_world_size() in (2, 4, 8):
        world: Any = dist.group.WORLD
        shared = symmetric_memory().empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
        symmetric_memory().rendezvous(shared, world)
        ops = torch.ops.symm_mem
        works["torch, one shot"] = lambda group: ops.one_shot_all_reduce(shared, "sum", group.group_name)
        # It works in place, so it is checked first; later calls sum what the one before left.
        works["torch, two shots"] = lambda group: ops.two_shot_all_reduce_(shared, "sum", group.group_name)
    if name in ("all_reduce", "broadcast"):
        # In place too, as NCCL's users call it.
        own = x.clone()
        works["NCCL"] = lambda group: _nccl(name, own)
    return works


def fused_gemm(name: str, a: Work, b: Work) -> dict[str, Work]:
    # Importing the module registers its operators.
    symmetric_memory()
    ops, works = torch.ops.symm_mem, dict[str, Callable[[Any], Tensor]]()
    if name == "all_gather_matmul":
        works["NCCL and cuBLAS"] = lambda group: _nccl("all_gather", a(group)) @ b(group)
    else:
        works["NCCL and cuBLAS"] = lambda group: _nccl(name.removeprefix("matmul_"), a(group) @ b(group))
    if _can_map() and name == "all_gather_matmul":
        works["torch, fused"] = lambda g: ops.fused_all_gather_matmul(a(g), [b(g)], 0, g.group_name)[1][0]
    elif _can_map() and name == "matmul_reduce_scatter":
        works["torch, fused"] = lambda g: ops.fused_matmul_reduce_scatter(a(g), b(g), "sum", 0, g.group_name)
    return works


def _can_map() -> bool:
    return bool(member_of(None).workspaces())


def _nccl(name: str, x: Tensor) -> Tensor:
    ranks, out = dist.get_world_size(), x
    if name == "all_reduce":
        dist.all_reduce(x)
    elif name == "broadcast":
        dist.broadcast(x, 0)
    elif name == "all_gather":
        all_gather_single(out := x.new_empty(len(x) * ranks, *x.shape[1:]), x)
    elif name == "reduce_scatter":
        reduce_scatter_single(out := x.new_empty(len(x) // ranks, *x.shape[1:]), x)
    else:
        dist.all_to_all_single(out := torch.empty_like(x), x)
    return out
