"""Noting torch's own collectives, at the operators that they all pass through."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup, distributed_c10d

from narrowgauge.suite.judge import trees
from narrowgauge.suite.judge.usage import Usage, bytes_leaving

# Every process group's collectives pass through these operators, the functional ones too.
# For each: its usual name, and the position of its input.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("barrier", 0),
}
_SYMMETRIC_COLLECTIVE = re.compile("reduce|all_gather|all_to_all|broadcast")
# Every call passes through it, in any mode and thread, and these operators have no kernel for it.
_KEY = torch._C.DispatchKey.BackendSelect


def watch(usage: Usage, stack: contextlib.ExitStack) -> None:
    def noting(operator: Any, name: str, position: int | None) -> Callable[..., Any]:
        def note(keys: Any, *arguments: Any, **options: Any) -> Any:
            usage.collectives.add(name)
            if position is None:
                usage.is_partial = True
            else:
                names = (each.name for each in operator._schema.arguments)
                _note_operator(usage, name, arguments[position], dict(zip(names, arguments, strict=False)))
            return operator.redispatch(keys.remove(_KEY), *arguments, **options)

        return note

    symmetric = {name: (f"symm_mem.{name}", None) for name in _symmetric_collectives()}
    for namespace, operators in (("c10d", _OPERATORS), ("symm_mem", symmetric)):
        library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
        for name, facts in operators.items():
            operator = getattr(getattr(torch.ops, namespace), name).default
            library.impl(name, noting(operator, *facts), _KEY.name, with_keyset=True)


def _note_operator(usage: Usage, name: str, inputs: Any, arguments: dict[str, Any]) -> None:
    group = ProcessGroup.unbox(arguments["process_group"])
    if name not in ("send", "recv") and (members := distributed_c10d._world.pg_group_ranks.get(group)):
        usage.sequences.setdefault((group.group_name, tuple(sorted(members))), []).append(name)
    if name == "barrier":
        return
    rank, ranks = group.rank(), group.size()
    sizes = [x.nbytes for x in trees.tensors(inputs).values()]
    size, is_root = sum(sizes), rank == arguments.get("root_rank", arguments.get("dst"))
    if splits := arguments.get("input_split_sizes"):
        # torch is the one to refuse splits that do not fit.
        usage.add(size - size * sum(splits[rank : rank + 1]) // max(sum(splits), 1))
    elif "input_tensors" in arguments and name in ("all_to_all", "reduce_scatter", "scatter"):
        # A tensor for each rank. Only a scatter's source has any.
        usage.add(size - sum(sizes[rank::ranks]))
    elif name in ("reduce", "gather", "send"):
        usage.add(0 if is_root else size)
    else:
        usage.add(0 if name == "recv" else bytes_leaving(name, size, ranks, is_root))


@functools.cache
def _symmetric_collectives() -> list[str]:
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    ours = (name for space, _, name in names if space == "symm_mem" and "." not in name)
    return [name for name in ours if _SYMMETRIC_COLLECTIVE.search(name)]
