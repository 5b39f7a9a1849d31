import pytest
import torch

import narrowgauge as ng
from narrowgauge.comm.ops import locate
from support.collectives import draw
from support.compare import assert_near, assert_same_bits
from support.ranks import worlds

OPTIONS = {"lr": 0.25, "betas": (0.8, 0.999), "eps": 0.01, "weight_decay": 0.5}


def draw_state(ranks, shape, dtype):
    shard, m, v = (draw(ranks, *shape, dtype=dtype, seed=seed) for seed in range(3))
    return list(zip(shard, draw(ranks, *shape, seed=3), m, [each.abs() / 500 for each in v], strict=True))


def torch_step(shard, grad, m, v):
    parameter = shard.double()
    parameter.grad, optimizer = grad.double(), torch.optim.AdamW([parameter], **OPTIONS)
    state = {"step": torch.tensor(1.0), "exp_avg": m.double(), "exp_avg_sq": v.double()}
    optimizer.state[parameter] = state
    optimizer.step()
    return parameter, state["exp_avg"], state["exp_avg_sq"]


def take_step(group, *state, is_held):
    state = [tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in state]
    options = OPTIONS | {"step": 2}
    if is_held:
        options |= {name: torch.full((1,), options[name], device=state[0].device) for name in ("step", "lr")}
    return ng.optim.adam_all_gather(*state, dtype=torch.bfloat16, group=group, **options), state


@worlds(kernels=(2,), distributed=(2,), streams=(3, 8))
@pytest.mark.parametrize(
    ("shape", "dtype", "is_held"),
    [
        ((7, 901), torch.float32, True),
        ((20_000,), torch.bfloat16, False),
        ((0, 4), torch.float32, False),
        pytest.param((2**22,), torch.float32, False, marks=pytest.mark.gpu),
    ],
)
def test_it_is_adamw_and_an_all_gather(world, shape, dtype, is_held):
    states = draw_state(world.size, shape, dtype)
    results = world.run(take_step, states, is_held=is_held)
    shards = torch.cat([got[1] for got, _ in results])
    for ((joined, *new), after), before in zip(results, states, strict=True):
        assert_same_bits(joined, shards.bfloat16())
        for got, want in zip(new, torch_step(*before), strict=True):
            assert got.dtype == dtype
            assert_near(got, want, 1e-6 if dtype == torch.float32 else 3e-3)
        assert all(map(torch.equal, after, before))
    assert world.launches == ([] if world.kind == "distributed" else ["portable_adam_gather"])


def disagree(group, *state):
    results = ng.optim.adam_all_gather(*(x[group.rank() :] for x in state), step=1, group=group)
    with pytest.raises(ng.comm.CommError, match="adam_all_gather"):
        ng.comm.check(group)
    ng.comm.reset(group)
    return results


@worlds(kernels=(2,))
def test_unequal_shards_spoil_every_result(world):
    for results in world.run(disagree, draw_state(world.size, (40,), torch.float32)):
        assert all(result.isnan().all() for result in results)


def check_op(group, *state):
    step = torch.ones((), device=state[0].device)
    arguments = (*state, step, None, 0, 0.1, [0.9, 0.99, 1e-8, 0.0], torch.bfloat16, *locate(group, step))
    torch.library.opcheck(
        torch.ops.narrowgauge.adam_all_gather, arguments, test_utils=("test_schema", "test_faketensor")
    )


@worlds(distributed=(2,))
def test_its_op_is_as_declared(world):
    world.run(check_op, draw_state(world.size, (3, 5), torch.float32))


def trace(group, *state):
    step = torch.ones((), device=state[0].device)

    def run(*state):
        return ng.optim.adam_all_gather(*state, step=step, group=group)

    assert all(map(torch.equal, torch.compile(run, fullgraph=True, backend="aot_eager")(*state), run(*state)))


@pytest.mark.gpu
@worlds(kernels=(2,))
def test_it_compiles_as_one_op(world):
    world.run(trace, draw_state(world.size, (3, 5), torch.float32))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"grad": torch.ones(5)}, ValueError, r"grad must have the shard's shape, \(4,\); got \(5,\)"),
        ({"exp_avg": torch.ones(4).double()}, TypeError, "exp_avg must be torch.bfloat16"),
        ({"step": 0}, ValueError, "step must be at least 1"),
        ({"lr": torch.ones(2)}, ValueError, "lr must have one element"),
        ({"step": torch.ones((), device="meta")}, ValueError, "step must be on cpu"),
        ({"betas": (0.9, 1)}, ValueError, "below 1; got 1"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = dict.fromkeys(("shard", "grad", "exp_avg", "exp_avg_sq"), torch.ones(4)) | {"step": 1}
    with pytest.raises(error, match=words):
        ng.optim.adam_all_gather(**arguments | change)
