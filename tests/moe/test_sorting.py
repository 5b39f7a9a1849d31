"""The sort by expert gives what Python's own stable sort does."""

import pytest
import torch

from narrowgauge.moe import routing

pytestmark = pytest.mark.any_kernel


def assert_sorted(ids, experts):
    order = routing.sort_slots(ids, experts)
    keys = [expert if 0 <= expert < experts else experts for expert in ids.flatten().tolist()]
    slots = sorted(range(len(keys)), key=keys.__getitem__)
    assert order.slot_of_row.tolist() == slots
    assert order.in_tail.tolist() == [keys[slot] == experts for slot in slots]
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
    assert launches == ([] if backend == "reference" else ["count_slots", "order_slots"])


def test_very_many_experts_are_sorted_without_a_table(backend, device, launches):
    assert_sorted(torch.tensor([[2**15, 7], [2**15 - 1, -1], [7, 0]], device=device), 2**15)
    assert not launches


def test_unchecked_ids_that_name_no_expert_go_to_the_tail(backend, device, monkeypatch):
    monkeypatch.setattr(routing, "check_ids", lambda *_: None)
    assert_sorted(torch.tensor([[2**32 + 1, 1], [-(2**40), 4], [-2, 0]], device=device), 3)


@pytest.mark.gpu
def test_a_large_and_skewed_table(device):
    ids = torch.rand(20_001, 8, generator=torch.Generator().manual_seed(0)) ** 4 * 513
    assert_sorted(ids.long().to(device), 512)
