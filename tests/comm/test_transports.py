"""Which transport a group takes, what crosses its link, and what it keeps."""

import gc
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import narrowgauge as ng
from narrowgauge.comm import layout
from narrowgauge.comm.control import member_of
from narrowgauge.comm.symmetric import memory, topology
from support import ranks
from support.collectives import call, draw
from support.compare import assert_near
from support.layers import Layer
from support.links import counting_link_bytes
from support.ranks import worlds


def gpus(count, **changes):
    """The last one has the changes."""
    linked = [f"gpu{index}" for index in range(count)]
    usual = {"machine": "a", "type": "cuda", "linked": linked, "may_share": False}
    places = [usual | {"uuid": uuid, "index": index} for index, uuid in enumerate(linked)]
    return [*places[:-1], places[-1] | changes]


@pytest.mark.parametrize(
    ("places", "obstacle"),
    [
        (gpus(8), None),
        (gpus(9), "more than 8 ranks"),
        (gpus(3, machine="b"), "different machines"),
        (gpus(3, index=0, may_share=True), "same device index"),
        (gpus(3, linked=["gpu1", "gpu2"]), "not all joined by NVLink"),
        (gpus(3, linked=["gpu2"], links_unknown="no NVML"), "NVLink cannot be detected: no NVML"),
    ],
)
def test_what_keeps_ranks_from_mapping_each_other(places, obstacle):
    found = topology.find_obstacle(places)
    assert found is None if obstacle is None else obstacle in found


def first_calls_of_new_groups(group, x):
    """In one group rank 1 seems to be elsewhere, and in the other it gets no memory."""
    place, sums = topology.locate_rank(x.device), []
    troubles = (
        mock.patch.object(topology, "locate_rank", return_value=place | {"machine": "elsewhere"}),
        mock.patch.object(
            memory, "rendezvous" if x.is_cuda else "Mapping", side_effect=RuntimeError("none left")
        ),
    )
    for trouble in troubles:
        fresh = dist.new_group([0, 1])
        if group.rank() == 1 or (x.is_cuda and trouble is troubles[1]):
            trouble.start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            total = ng.comm.all_reduce(ng.comm.all_reduce(x, group=fresh), group=fresh)
        sums.append((total, [str(each.message) for each in caught if "narrowgauge" in str(each.message)]))
        mock.patch.stopall()
    return sums


def test_all_ranks_fall_back_together_and_the_first_says_why_once():
    with ranks.Processes(2) as pool:
        world = pool.world(2, "kernels")
        results = world.run(first_calls_of_new_groups, [(torch.ones(4),)] * 2)
    assert not world.launches
    causes = ("the ranks are on different machines", "could not get symmetric memory: none left")
    for cause, (first_total, (warning,)), (second_total, silence) in zip(causes, *results, strict=True):
        assert first_total.tolist() == second_total.tolist() == [4] * 4
        assert "of 2 ranks uses torch.distributed" in warning
        assert cause in warning
        assert not silence


def reduce_where_gloo_cannot_connect(group, x, *, cut_off):
    fresh = dist.new_group([0, 1])
    ng.comm.configure(fresh, timeout=0.5)
    interface = {"GLOO_SOCKET_IFNAME": "no-such-interface"} if group.rank() in cut_off else {}
    dist.barrier()
    with mock.patch.dict(os.environ, interface), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total = ng.comm.all_reduce(ng.comm.all_reduce(x, group=fresh), group=fresh)
        with pytest.raises(ng.comm.CommError, match="both called all_reduce"):
            ng.comm.all_reduce(x[group.rank() :], group=fresh)
    return total, [str(each.message) for each in caught]


def test_hosts_that_gloo_cannot_connect_still_compare_their_calls():
    with ranks.Processes(2) as pool:
        for cut_off in ([0, 1], [1]):
            (total, (warning,)), (same_total, silence) = pool.world(2, "distributed").run(
                reduce_where_gloo_cannot_connect, [(torch.ones(4),)] * 2, cut_off=cut_off
            )
            assert total.tolist() == same_total.tolist() == [4] * 4
            assert "set GLOO_SOCKET_IFNAME" in warning
            assert any(f"Rank {rank} says" in warning for rank in cut_off)
            assert "no-such-interface" in warning
            assert not silence


def layer_over(group, *layer):
    return Layer(*layer).run(recipe="fp8", group=group)


@pytest.mark.nccl
def test_the_kernels_run_between_the_collectives_of_a_job_that_has_only_nccl():
    layer = Layer.draw(70, 256, 128, 4, 2, "cpu")
    shares = [
        layer._replace(gate_up=layer.gate_up[own], down=layer.down[own]) for own in (slice(2), slice(2, 4))
    ]
    with ranks.Processes(2, "nccl") as pool:
        results = (world := pool.world(2, "kernels")).run(layer_over, [*map(tuple, shares)])
    assert any(name.endswith("gemm") for name in world.launches)
    assert "portable_combine" not in world.launches
    for out, *_ in results:
        assert_near(out, layer.exact()[0], 0.1)


def call_on_the_wrong_device(group):
    with mock.patch.object(member_of(group), "device_types", ["cuda"]):
        ng.comm.all_reduce(torch.ones(1), group=group)


def refuse_the_wrong_device(group):
    assert "cpu" in member_of(group).device_types or dist.get_backend(group) == "nccl"
    with pytest.raises(ValueError, match="back ends need tensors on cuda; got cpu"):
        call_on_the_wrong_device(group)


@worlds(distributed=(2,))
def test_a_tensor_that_the_back_end_cannot_take_is_refused_and_leaves_no_fault(world):
    world.run(refuse_the_wrong_device, [()] * 2)


def count_link_bytes(group, *inputs, **options):
    with counting_link_bytes(group, inputs[0].device) as counts:
        call(group, *inputs, **options)
    return sum(counts)


@worlds(kernels=(2,), distributed=(2,))
@pytest.mark.parametrize(
    ("name", "wires"),
    [
        ("all_reduce", ["int8", "fp8"]),
        ("reduce_scatter", ["fp8"]),
        ("all_gather", ["fp8"]),
        ("all_to_all_v", ["mxfp8"]),
    ],
)
def test_a_wire_carries_at_most_54_percent_of_bf16s_bytes(world, name, wires, device):
    if device.type == "cuda" and world.kind == "kernels":
        pytest.skip("the kernels' accesses are counted in Triton's interpreter")
    others, options = ((torch.tensor([16, 16]),), {"capacity": 32}) if name == "all_to_all_v" else ((), {})
    inputs = [(x, *others) for x in draw(2, 32, 1024)]
    plain, *narrow = (
        sum(world.run(count_link_bytes, inputs, name=name, wire=wire, **options)) for wire in [None, *wires]
    )
    assert plain >= 32 * 1024 * 2
    assert all(0.5 < count / plain <= 0.54 for count in narrow), (plain, narrow)


def allocate_and_drop(group, x):
    kept = ng.comm.empty(8, group=group)
    (workspace,) = member_of(group).workspaces()
    gc.collect()
    before = len(workspace._allocations)
    views = [ng.comm.empty((2, 3), dtype=torch.int16, group=group)[1] for _ in range(3)]
    during = len(workspace._allocations)
    del views
    return (
        during - before,
        len(workspace._allocations) - before,
        kept.shape,
        workspace.state.nbytes,
        workspace.channels,
    )


@worlds(kernels=(2,))
def test_symmetric_tensors_go_with_their_last_view_and_the_workspace_is_as_stated(world):
    *counts, workspace_bytes, channels = world.run(allocate_and_drop, [(torch.ones(1),)] * 2)[0]
    assert counts == [3, 0, (8,)]
    assert workspace_bytes == layout.workspace_bytes(channels)
    assert round(layout.workspace_bytes(132) / 2**20) == 66
