"""The collectives under torch's compiler, checkpointing and checks, and given bad input."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.comm import ops
from narrowgauge.comm.calls import Ragged
from support.collectives import draw
from support.compare import assert_all_near
from support.ranks import worlds


def block(x, w, splits, group):
    x = ng.comm.all_to_all_v(x + ng.comm.broadcast(x, group=group), splits, capacity=len(x), group=group)[0]
    gathered = ng.comm.all_gather_v(x[: 1 + group.rank()], capacity=len(x), group=group)[0]
    x = ng.comm.ring_shift(x, group=group) + gathered
    x = ng.fused.matmul_reduce_scatter(ng.fused.all_gather_matmul(x, w, group=group).tanh(), w, group=group)
    x, summed = ng.fused.all_reduce_rms_norm(x, w[0], residual=x, group=group)
    return ng.comm.all_reduce(x * summed, op="avg", group=group)


def checkpointed(*arguments):
    return checkpoint(block, *arguments, use_reentrant=False)


def eager_and_otherwise(group, x, w, splits, *, compiler):
    torch.compiler.reset()
    results = []
    for run in (
        block,
        torch.compile(checkpointed, fullgraph=True, backend=compiler) if compiler else checkpointed,
    ):
        out = run(x.requires_grad_(), w.requires_grad_(), splits, group)
        results.append([out, *torch.autograd.grad(out.square().sum(), (x, w))])
    return results


@worlds(distributed=(2,))
@pytest.mark.parametrize("compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_checkpointed_and_compiled_gradients_are_the_eager_ones(world, compiler):
    xs, ws = (draw(2, rows, 16, dtype=torch.float32, seed=rows) for rows in (4, 16))
    inputs = [(x, w / 4, torch.tensor([2, 2])) for x, w in zip(xs, ws, strict=True)]
    for eager, other in world.run(eager_and_otherwise, inputs, compiler=compiler):
        assert_all_near(other, eager, 1e-5)


def change_results_in_place(group, x):
    x.requires_grad_()
    results = [
        ng.comm.all_gather(x, group=group),
        ng.comm.all_gather(x.to(torch.float8_e4m3fn), group=group).float(),
        ng.comm.all_to_all(x, group=group),
        ng.fused.matmul_all_reduce(x[None], torch.eye(4, device=x.device), group=group),
    ]
    return [torch.autograd.grad(result.mul_(2).sum(), x)[0].unique().tolist() for result in results]


@worlds(kernels=(2,), distributed=(2,))
def test_results_are_no_views_and_fp8_has_a_gradient(world):
    assert world.run(change_results_in_place, [(torch.ones(2, 4),)] * 2)[0] == [[4], [4], [2], [4]]


def opcheck(group, x):
    where, known = ops.locate(group, x), torch.ops.narrowgauge
    splits = x.new_full((1,), 3, dtype=torch.int64)
    x.requires_grad_()
    torch.library.opcheck(known.dense_collective, (x, 0, 1, None, None, None, *where))
    torch.library.opcheck(known.all_to_all_v, (x, splits, 5, *Ragged(), *where))
    torch.library.opcheck(known.all_to_all_v, (x, splits + 1, 5, *Ragged("all_gather_v"), *where))
    torch.library.opcheck(known.all_gather_matmul, (x, x.detach().clone(), None, *where))
    torch.library.opcheck(known.matmul_reduce, (x, x.detach().clone(), True, *where))
    weight = x[0].detach().clone()
    torch.library.opcheck(known.reduce_norm, (x, weight, None, None, 0.1, None, "sum", *where))


@worlds(distributed=(1,))
def test_opcheck(world):
    world.run(opcheck, [(x,) for x in draw(1, 4, 4, dtype=torch.float32)])


def multiply_under_autocast(group, a, b):
    with torch.autocast(a.device.type, torch.bfloat16):
        out = ng.fused.matmul_all_reduce(a.requires_grad_(), b, group=group)
    return out.dtype, torch.autograd.grad(out.sum(), a)[0].dtype


@worlds(distributed=(2,))
def test_products_follow_autocast(world):
    inputs = [(torch.ones(2, 4), torch.ones(4, 4).half())] * 2
    assert world.run(multiply_under_autocast, inputs)[0] == (torch.bfloat16, torch.float32)


def refuse_bad_input(group, x):
    comm, fused, splits = ng.comm, ng.fused, x.new_ones(2, dtype=torch.int64)
    cases = [
        (comm.all_reduce, [[1.0]], {}, TypeError, "x must be a tensor; got list"),
        (comm.all_reduce, [x.bool()], {}, TypeError, "x must be torch.bfloat16 or .*; got torch.bool"),
        (comm.all_reduce, [x], {"op": "mean"}, ValueError, "'sum', 'avg', 'max', 'min'; got 'mean'"),
        (comm.all_reduce, [x.int()], {"op": "avg"}, TypeError, "needs floating-point numbers"),
        (comm.all_reduce, [x], {"op": "max", "wire": "fp8"}, ValueError, "a wire needs op='sum' or 'avg'"),
        (comm.all_gather, [x], {"wire": "nvfp4"}, ValueError, "'int8', 'fp8', 'mxfp8'; got 'nvfp4'"),
        (comm.all_gather, [x.int()], {"wire": "int8"}, TypeError, "to cross a wire, must be"),
        (comm.all_gather, [x], {"dim": 2}, ValueError, "dim must be from -2 to 1; got 2"),
        (comm.all_gather, [x.to_sparse()], {}, TypeError, "must be a dense tensor"),
        (comm.reduce_scatter, [x], {}, ValueError, r"2 ranks must divide dimension 0 of x; got \(3, 4\)"),
        (comm.broadcast, [x], {"src": 2}, ValueError, "src must be from 0 to 1; got 2"),
        (comm.all_to_all_v, [x, [1, 1]], {"capacity": 4}, TypeError, "splits must be a tensor"),
        (comm.all_to_all_v, [x, splits[:1]], {"capacity": 4}, ValueError, r"shape \(ranks=2\); got \(1,\)"),
        (comm.all_to_all_v, [x, splits], {"capacity": 4.0}, TypeError, "capacity must be an integer"),
        (comm.all_gather_v, [x[0, 0]], {"capacity": 4}, ValueError, "x must have rows"),
        (comm.all_gather_v, [x], {"capacity": -1}, ValueError, "capacity must be at least 0; got -1"),
        (comm.ring_shift, [x], {"shift": 0.5}, TypeError, "shift must be an integer"),
        (comm.start_all_gather, [x], {"chunks": 2}, ValueError, "chunks=2 must divide the rows"),
        (comm.configure, [], {"timeout": 0}, ValueError, "timeout must be from 0.001"),
        (comm.configure, [], {"max_sms": 0}, ValueError, "max_sms must be at least 1; got 0"),
        (comm.peers, [x], {}, RuntimeError, "this group uses torch.distributed"),
        (comm.all_reduce, [x], {"group": -100}, ValueError, "that this rank belongs to"),
        (comm.all_reduce, [x], {"group": [0, 1]}, TypeError, "must be a ProcessGroup.*; got list"),
        (fused.all_gather_matmul, [x, x], {}, ValueError, r"b must have shape \(K=4, N\); got \(3, 4\)"),
        (fused.all_gather_matmul, [x, x.T], {"recipe": "nvfp4"}, ValueError, "'bf16', 'fp8'; got 'nvfp4'"),
        (fused.matmul_all_reduce, [x, x.T.half()], {}, TypeError, "like a outside autocast"),
        (fused.matmul_reduce_scatter, [x, x.T], {}, ValueError, "2 ranks must divide dimension 0 of a"),
        (fused.all_reduce_bias, [x, x], {}, ValueError, r"bias must have shape \(D=4\)"),
        (
            fused.all_reduce_rms_norm,
            [x, x[0]],
            {"residual": x[0]},
            ValueError,
            "residual must have x's shape",
        ),
    ]
    for function, arguments, options, error, message in cases:
        with pytest.raises(error, match=message):
            function(*arguments, **{"group": group} | options)


@worlds(distributed=(2,))
def test_bad_input_says_what_was_needed_and_what_came(world):
    world.run(refuse_bad_input, [(torch.ones(3, 4),)] * 2)


def test_without_a_process_group_it_says_how_to_get_one():
    with pytest.raises(RuntimeError, match=r"init_process_group.*torchrun"):
        ng.comm.all_reduce(torch.ones(1))
