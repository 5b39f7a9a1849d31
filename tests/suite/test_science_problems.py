"""Problems 63, 64 and 78."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.compare import assert_all_near
from support.ranks import worlds
from support.suite import call, call_both, recorded

TOLERANCES = {
    "63_deepmd_kalman_filter_optimizer": 1e-6,
    "64_gnn_neighbor_sampling": 0,
    "78_magi1_tile_parallel_vae_decode": 0.005,
    "78_magi1_tile_parallel_vae_decode__temporal": 0.005,
}


@worlds(kernels=(2,), distributed=(2,))
@pytest.mark.parametrize("name", TOLERANCES)
def test_the_reference_and_the_kernels_match_the_recorded_outputs(world, name):
    arguments, outputs = recorded(name)
    which = "solution" if world.kind == "kernels" else "reference"
    for got, want in zip(world.run(call, arguments, number=int(name[:2]), which=which), outputs, strict=True):
        assert [t.dtype for t in tree_leaves(got)] == [t.dtype for t in tree_leaves(want)]
        assert_all_near(tree_leaves(got), tree_leaves(want), TOLERANCES[name])
    assert bool(world.launches) == (which == "solution")


@worlds(distributed=(3,))
@pytest.mark.parametrize("number", [63, 64, 78])
def test_solutions_work_without_kernels_and_with_three_ranks(world, number):
    for want, got in world.run(call_both, [()] * 3, number=number):
        assert_all_near(tree_leaves(got), tree_leaves(want), 1e-6)


@worlds(distributed=(2,))
@pytest.mark.parametrize("which", ["reference", "solution"])
def test_a_rank_with_an_empty_frontier_still_serves_the_other(world, which):
    # The edges are 1 -> 2, 1 -> 3 and 2 -> 1, and only rank 0 knows them.
    row_ptr, owners = torch.tensor([0, 0, 2, 3, 3]), torch.zeros(4, dtype=torch.int64)
    arguments = [
        (torch.tensor([seed]), [-1, 1, 1], row_ptr, torch.tensor(col), owners)
        for seed, col in ((0, [2, 3, 1]), (1, [0, 0, 0]))
    ]
    idle, busy = ([t.tolist() for t in own] for own in world.run(call, arguments, number=64, which=which))
    assert idle == [[0], [], [], []]
    assert busy == [[1, 2, 3], [1, 2, 0], [0, 0, 1], [0, 1, 2]]
