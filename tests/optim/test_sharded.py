"""Muon on FSDP2's parameters and other DTensors, against the same optimizer on whole tensors."""

import collections
import contextlib
import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import narrowgauge as ng
from narrowgauge.optim import Muon, batching
from narrowgauge.optim.sharded import owners
from support import ranks
from support.compare import assert_near, assert_same_bits
from support.problems import gaussian
from support.ranks import own_device, worlds
from support.synchronization import forbidding_synchronization

HAS_GPU = torch.cuda.is_available()
# Making a mesh of two dimensions takes every process of the pool.
POOL = 4 if HAS_GPU else 6
whole_pool = worlds(distributed=(POOL,), kernels=(POOL,) if HAS_GPU else ())

WEIGHTS = {
    "few_rows": ((3, 40), {}),
    "tall": ((37, 12), {}),
    "square": ((12, 12), {}),
    "experts": ((5, 12, 18), {}),
    "gate_up": ((2, 24, 12), {"split": 2, "ns_steps": 3, "nesterov": False}),
    "qkv": ((12, 18), {"split": (10, 3, 5), "transposed": True, "adjust_lr_fn": "match_rms_adamw"}),
    "table": ((3, 6), {"algorithm": "adamw"}),
}


def line(group, device=None):
    return DeviceMesh.from_group(group, (device or own_device()).type)


@functools.cache
def grid():
    return init_device_mesh(own_device().type, (POOL // 2, 2), mesh_dim_names=("outer", "inner"))


def place(x, mesh, *placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def with_fsdp(x, mesh, dim=0):
    module = nn.Module()
    module.weight = nn.Parameter(x)
    return fully_shard(module, mesh=mesh, shard_placement_fn=lambda _: Shard(dim)).weight.detach()


def over_experts(x, dim):
    if x.dim() == 2:
        return with_fsdp(x, line(dist.group.WORLD))
    return with_fsdp(place(x, grid()["inner"], Shard(0)), grid()["outer"], dim)


LAYOUTS = {
    "fsdp": lambda x, group: with_fsdp(x, line(group, x.device)),
    "hsdp": lambda x, _: with_fsdp(x, grid()),
    "tp rows + fsdp": lambda x, _: with_fsdp(place(x, grid()["inner"], Shard(0)), grid()["outer"]),
    "tp columns + fsdp": lambda x, _: with_fsdp(
        place(x, grid()["inner"], Shard(x.dim() - 1)), grid()["outer"]
    ),
    "ep + fsdp on experts": lambda x, _: over_experts(x, 0),
    "ep + fsdp on rows": lambda x, _: over_experts(x, 1),
    "rows twice": lambda x, _: place(x, grid(), Shard(x.dim() - 2), Shard(x.dim() - 2)),
    "replicas": lambda x, _: place(x, grid(), Replicate(), Replicate()),
    "some plain": lambda x, group: x if len(x) % 2 else place(x, line(group), Shard(1)),
}


class Twins:
    """A sharded optimizer and a whole one. Where each element lies is read from a sharded range."""

    def __init__(self, group, layout, weights=WEIGHTS, dtype=torch.float32, device=None):
        self.whole, self.sharded, self.indices = [], [], []
        for shape, _ in weights.values():
            numbers = torch.arange(math.prod(shape), device=device or own_device()).view(shape)
            self.indices.append(LAYOUTS[layout](numbers.float(), group))
            self.whole.append(nn.Parameter(gaussian(*shape, device=numbers.device, dtype=dtype) / 100))
            self.sharded.append(nn.Parameter(self.shard(self.whole[-1].detach(), self.indices[-1])))
        self.one, self.many = (
            Muon([{"params": [(n, x)], **weights[n][1]} for n, x in zip(weights, xs, strict=True)], lr=0.1)
            for xs in (self.whole, self.sharded)
        )

    @staticmethod
    def shard(x, index):
        out = torch.empty_like(index, dtype=x.dtype)
        local(out).copy_(x.flatten()[local(index).long()])
        return out

    def set_gradients(self, seed, scale=1.0):
        for whole, sharded, index in zip(self.whole, self.sharded, self.indices, strict=True):
            grad = gaussian(*whole.shape, device=whole.device, dtype=whole.dtype, seed=seed + 1)
            # Shards differ in size, which normalizing each alone would lose.
            whole.grad = (
                grad * scale * torch.linspace(1, 4, grad.shape[-2], device=grad.device)[:, None].to(grad)
            )
            sharded.grad = self.shard(whole.grad, index)

    def step(self, seed, scale=1.0):
        self.set_gradients(seed, scale)
        self.one.step()
        self.many.step()

    def compare(self):
        for whole, sharded, index in zip(self.whole, self.sharded, self.indices, strict=True):
            pairs = [(sharded, whole)]
            for name, value in self.many.state[sharded].items():
                if name != "step":
                    assert getattr(value, "placements", None) == getattr(sharded, "placements", None)
                    pairs.append((value, self.one.state[whole][name]))
            for got, want in pairs:
                got, want = local(got.detach()), local(self.shard(want.detach(), index))
                # cuBLAS rounds by the batch's size, and AdamW on the CPU by an element's place in a vector.
                if got.is_cuda or "step" in self.one.state[whole]:
                    assert_near(got, want, 0.03 if got.is_cuda else 1e-6)
                else:
                    assert_same_bits(got, want)


@contextlib.contextmanager
def counting():
    """The matrices that this rank orthogonalizes, and the bytes of each message that it hands over."""
    seen, run = collections.defaultdict(list), batching._run

    def spy(name):
        original = getattr(ng.comm, name)
        return lambda x, **options: seen[name].append(x.nbytes) or original(x, **options)

    def count(batch, options):
        seen["matrices"] += [tuple(matrix.shape) for stack in batch for matrix in stack.source]
        run(batch, options)

    with (
        mock.patch.object(batching, "_run", count),
        mock.patch.multiple(ng.comm, all_to_all=spy("all_to_all"), all_gather=spy("all_gather")),
    ):
        yield seen


def step_twice(group, layout, bucket=owners.BUCKET_ELEMENTS, scale=1.0, **options):
    twins = Twins(group, layout, **options)
    with mock.patch.object(owners, "BUCKET_ELEMENTS", bucket):
        twins.step(0, scale)
        twins.set_gradients(1, scale)
        twins.one.step()
        with counting() as seen:
            twins.many.step()
    twins.compare()
    return seen, [(local(i), local(x.detach())) for i, x in zip(twins.indices, twins.sharded, strict=True)]


@whole_pool
@pytest.mark.parametrize(
    "layout", [name for name in LAYOUTS if name != "some plain" and (HAS_GPU or name != "rows twice")]
)
def test_each_matrix_is_orthogonalized_once_and_steps_as_on_one_rank(layout, world):
    seen, shards = zip(*world.run(step_twice, [()] * POOL, layout=layout), strict=True)
    assert sum(len(own["matrices"]) for own in seen) == 3 + 5 + 2 * 2 + 3
    for copies in zip(*shards, strict=True):
        indices, values = (torch.cat([x.flatten() for x in each]) for each in zip(*copies, strict=True))
        assert torch.equal(
            torch.empty_like(values).index_put_((indices.long(),), values)[indices.long()], values
        )


@worlds(distributed=(3,))
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "some plain"},
        {"layout": "fsdp", "dtype": torch.bfloat16, "scale": 1e-30},
        {"layout": "fsdp", "dtype": torch.float16},
        {"layout": "fsdp", "dtype": torch.float64, "scale": 1e-200},
    ],
    ids=str,
)
def test_plain_tensors_beside_dtensors_and_other_dtypes(options, world):
    world.run(step_twice, [()] * 3, **options)


@worlds(kernels=(2,))
def test_the_kernels_step_shards(world):
    weights = {"one_row": ((1, 9), {}), "fused": ((9, 5), {"split": (6, 3)})}
    world.run(
        step_twice,
        [()] * 2,
        layout="fsdp",
        weights={n: (s, o | {"ns_steps": 1}) for n, (s, o) in weights.items()},
    )
    assert {"stage_matrices", "portable_gather", "apply_matrices"} <= set(world.launches)


@pytest.mark.gpu
def test_eight_ranks_of_which_two_hold_no_rows():
    """It needs no GPU, but a pool of its own is too slow for CI, where "few_rows" leaves ranks empty."""
    options = {"layout": "fsdp", "weights": {"w": ((18, 2304), {})}, "device": torch.device("cpu")}
    with ranks.Processes(8) as pool:
        results = pool.world(8, "distributed").run(step_twice, [()] * 8, **options)
    assert [len(shards[0][1]) for _, shards in results] == [3] * 6 + [0] * 2


@worlds(distributed=(2,))
def test_only_shared_matrices_move_in_bfloat16_and_in_bounded_buckets(world):
    def run(weights, **options):
        return [
            seen for seen, _ in world.run(step_twice, [()] * 2, layout="fsdp", weights=weights, **options)
        ]

    private = {"experts": ((4, 8, 16), {}), "gate_up": ((16, 16), {"split": 2})}
    shared = {str(index): ((8, 16), {}) for index in range(8)}
    assert run(private) == [{"matrices": [(8, 16)] * 3}] * 2
    # Each way, a rank hands over its half of all eight.
    assert run(private | shared) == [{"matrices": [(8, 16)] * 7, "all_to_all": [8 * 4 * 16 * 2] * 2}] * 2
    assert run(shared, bucket=256) == [{"matrices": [(8, 16)] * 4, "all_to_all": [256 * 2] * 4}] * 2


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=8),
    st.tuples(st.integers(1, 5), st.integers(1, 3)),
    st.integers(1, 3),
    st.integers(1, 30_000),
)
def test_buckets_are_balanced_and_bounded_and_their_pieces_never_overlap(shapes, holders, replicas, most):
    blocks = tuple(owners.Block(n, range(rows), (rows, k), ((0,), (1,)), holders) for n, rows, k in shapes)
    size, dealt = replicas * math.prod(holders), []
    largest = max(math.prod(piece.shape) + 7 for block in blocks for piece in owners.pieces(block))
    for bucket in owners.plan_buckets(blocks, replicas, most):
        loads, taken = [0] * size, []
        for run in bucket.runs:
            block, count = blocks[run.block], run.end - run.start
            dealt += [(run.block, index) for index in range(run.start, run.end)]
            loads[run.owner] += count * owners.cost(block)
            for holder, (piece, offset) in enumerate(zip(owners.pieces(block), run.offsets, strict=True)):
                taken += [(run.owner, holder, offset + i) for i in range(count * math.prod(piece.shape))]
        assert len(set(taken)) == len(taken)
        assert max(offset for *_, offset in taken) < bucket.length <= max(most // size, largest)
        assert max(loads) - min(loads) <= max(owners.cost(blocks[run.block]) for run in bucket.runs)
    assert sorted(dealt) == [(index, i) for index, block in enumerate(blocks) for i in range(block.matrices)]


def disagree(group):
    twins, is_odd_one = Twins(group, "hsdp"), group.rank() == 1
    twins.step(0)
    for culprit, missing in [
        ("tall", twins.sharded[1:2]),
        ("few_rows", twins.sharded),
        ("table", twins.sharded[-1:]),
    ]:
        twins.set_gradients(1)
        for parameter in missing if is_odd_one else []:
            parameter.grad = None
        with pytest.raises(
            ng.comm.CommError, match=f"{culprit} of shape .* must have a gradient on all ranks"
        ):
            twins.many.step()
    with pytest.raises(ng.comm.CommError, match="must give Muon the same parameters"):
        Muon(twins.sharded[is_odd_one:]).step()
    # Nothing has changed, and a gradient that all ranks lack is skipped.
    twins.set_gradients(1)
    twins.whole[1].grad = twins.sharded[1].grad = None
    twins.one.step()
    twins.many.step()
    twins.compare()


@worlds(distributed=(POOL,))
def test_ranks_that_disagree_all_raise_before_anything_changes(world):
    world.run(disagree, [()] * POOL)


def step_on_unsummed_gradients(group):
    twins, mesh = Twins(group, "fsdp"), line(group)
    twins.set_gradients(0)
    for index, (whole, sharded) in enumerate(zip(twins.whole, twins.sharded, strict=True)):
        share = torch.where((whole.grad > 0) == group.rank(), whole.grad, 0)
        forms = [(share, Partial()), (2 * share, Partial("avg")), (whole.grad, Replicate())]
        values, placement = forms[index % 3]
        sharded.grad = DTensor.from_local(values, mesh, [placement])
    twins.one.step()
    twins.many.step()
    twins.compare()


@worlds(distributed=(2,))
def test_partial_and_replicated_gradients_give_the_right_step(world):
    world.run(step_on_unsummed_gradients, [()] * 2)


def refuse(group):
    mesh, x = line(group), torch.ones(8, 4, device=own_device())
    uneven = DTensor.from_local(x[: 3 + 2 * group.rank()], mesh, [Shard(0)], shape=x.shape, stride=x.stride())
    for tensor, message in [
        (DTensor.from_local(x, mesh, [Partial()]), "must be sharded or replicated"),
        (place(x, mesh, _StridedShard(0, split_factor=2)), "each shard must be one block"),
        (uneven, r"this rank must hold \(4, 4\) of a parameter of shape \(8, 4\); got \([35], 4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            Muon([nn.Parameter(tensor)])
    weight = nn.Parameter(place(x, mesh, Shard(0)))
    optimizer, weight.grad = Muon([weight]), uneven
    with pytest.raises(RuntimeError, match=r"a gradient must be, like its parameter, .* \(4, 4\)"):
        optimizer.step()
    weight.grad, optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight), x
    with pytest.raises(RuntimeError, match=r"momentum_buffer must be, .* a DTensor .*; got a plain tensor"):
        optimizer.step()


@worlds(distributed=(2,))
def test_layouts_that_cannot_work_are_refused(world):
    world.run(refuse, [()] * 2)


def train(group, folder, steps):
    """Goes on from the checkpoint unless it starts at step 0. All ranks take the same batches."""
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(7, 8), "gate_up_proj": nn.Linear(8, 10), "down": nn.Linear(10, 8)}
    whole = nn.Sequential(collections.OrderedDict(layers))
    sharded = fully_shard(copy.deepcopy(whole), mesh=line(group, torch.device("cpu")))
    one, many = (Muon(ng.optim.param_groups(model), lr=0.1) for model in (whole, sharded))
    assert one.state_dict()["param_groups"] == many.state_dict()["param_groups"]

    def state():
        return {"model": sharded.state_dict(), "optimizer": get_optimizer_state_dict(sharded, many)}

    def take(model, optimizer, step):
        model(torch.arange(step, step + 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if steps.start:
        dcp.load(loaded := state(), checkpoint_id=folder, process_group=group)
        set_optimizer_state_dict(sharded, many, loaded["optimizer"])
    for step in range(steps.stop):
        take(whole, one, step)
        if step in steps:
            take(sharded, many, step)
    for got, want in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_near(got.full_tensor(), want, 0.01)
    if not steps.start:
        dcp.save(state(), checkpoint_id=folder, process_group=group)


@worlds(distributed=(POOL,))
def test_an_fsdp2_model_trains_and_resumes_on_fewer_ranks(world, processes, tmp_path):
    world.run(train, [()] * POOL, folder=tmp_path, steps=range(2))
    processes.world(2, "distributed").run(train, [()] * 2, folder=tmp_path, steps=range(2, 4))


def step_without_waiting(group):
    weights = {"gram": ((4, 1024, 4096), {}), "square": ((2048, 2048), {}), "table": WEIGHTS["table"]}
    twins = Twins(group, "ep + fsdp on rows", weights)
    twins.step(0)
    with forbidding_synchronization():
        twins.many.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        twins.many.step()
    graph.replay()
    twins.one.step()
    twins.one.step()
    twins.compare()


@pytest.mark.gpu
@worlds(kernels=(4,))
def test_a_step_never_waits_for_the_gpu_and_can_be_captured(world):
    world.run(step_without_waiting, [()] * 4)
