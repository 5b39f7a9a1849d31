"""The sort by expert gives what Python's own stable sort does."""

import pytest
import torch

from narrowgauge.moe import routing
from narrowgauge.moe.kernels import sorting
from narrowgauge.moe.parallel.dispatcher import LocalDispatcher
from support.problems import gaussian

pytestmark = pytest.mark.any_kernel


def assert_sorted(ids, experts):
    order = routing.sort_slots(ids, experts)
    keys = [expert if 0 <= expert < experts else experts for expert in ids.flatten().tolist()]
    slots = sorted(range(len(keys)), key=keys.__getitem__)
    assert order.slot_of_row.tolist() == slots
    assert order.token_of_row.tolist() == [slot // ids.shape[1] for slot in slots]
    assert order.row_of_slot.flatten()[slots].tolist() == list(range(len(slots)))
    assert torch.equal(order.offs.cpu(), torch.tensor([*keys, experts]).bincount()[:-1].cumsum(0).int())


@pytest.mark.parametrize(
    ("tokens", "slots", "experts"),
    [(0, 2, 3), (5, 0, 3), (9, 2, 0), (1, 1, 1), (64, 2, 128), (43, 3, 127), (300, 3, 7), (3, 2, 2048)],
)
def test_the_sort_is_stable(tokens, slots, experts, backend, device, launches, dirty_memory):
    ids = torch.randint(-1, experts + 1, (slots, tokens), generator=torch.Generator().manual_seed(0))
    assert_sorted(ids.to(device, torch.int32 if tokens % 2 else torch.int64).T, experts)
    assert launches == ([] if backend == "reference" else ["count_slots", "accumulate_counts", "order_slots"])


def test_a_table_of_several_steps_for_each_program(backend, device, monkeypatch):
    monkeypatch.setattr(sorting, "_MAX_SCANNERS", 2)
    assert_sorted(torch.randint(2049, (550, 2), generator=torch.Generator().manual_seed(0)).to(device), 2048)


@pytest.mark.parametrize("experts", [0, 5])
def test_weights_go_to_their_rows_and_back_but_not_through_the_tail(experts, backend, device):
    ids = torch.randint(-1, experts + 1, (70, 3), generator=torch.Generator().manual_seed(0)).to(device)
    has_expert, order = (ids >= 0) & (ids < experts), routing.sort_slots(ids, experts)
    weights = gaussian(3, 70, device=device).T.where(has_expert, torch.nan)
    dispatcher = LocalDispatcher(order.offs, order.row_of_slot, order.token_of_row, backend)
    rows, back, wanted = (
        torch.empty(210, device=device),
        torch.empty(70, 3, device=device),
        weights.float().nan_to_num(),
    )
    dispatcher.dispatch_weights(weights, rows)
    assert torch.equal(rows, wanted.flatten()[order.slot_of_row])
    dispatcher.combine_weights(rows.where(has_expert.flatten()[order.slot_of_row], torch.nan), back)
    assert torch.equal(back, wanted)


def test_very_many_experts_are_sorted_without_a_table(backend, device, launches):
    assert_sorted(torch.tensor([[2**15, 7], [2**15 - 1, -1], [7, 0]], device=device), 2**15)
    assert not launches


@pytest.mark.replayed
def test_unchecked_ids_that_name_no_expert_go_to_the_tail(backend, device, monkeypatch):
    monkeypatch.setattr(routing, "check_ids", lambda *_: None)
    assert_sorted(torch.tensor([[2**32 + 1, 1], [-(2**40), 4], [-2, 0]], device=device), 3)


@pytest.mark.gpu
def test_a_large_and_skewed_table(device):
    ids = torch.rand(20_001, 8, generator=torch.Generator().manual_seed(0)) ** 4 * 513
    assert_sorted(ids.long().to(device), 512)
