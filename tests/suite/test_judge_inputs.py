"""The tiny inputs are large and varied enough to show mistakes that a first block or a default would hide."""

import pytest
import torch

from narrowgauge.suite.problems.p64_gnn_neighbor_sampling import sample
from support.judging import expect, judge, together, write
from support.suite import drawn

pytestmark = together

_WRONG = {
    "only the first block summed": (
        1,
        """
        def solution(x):
            total = reference(x)
            total.view(-1)[8192:] = 0
            return total
        """,
    ),
    "only the first steps along K": (13, "solution = lambda a, b: reference(a[:, :128], b[:128])"),
    "no epsilon": (41, "solution = lambda *a: reference(*a[:11], 0.0, a[12])"),
    "the realistic size's step": (42, "solution = lambda *a: reference(*a[:12], 3)"),
    "zero divided by zero": (
        44,
        """
        def solution(x, block_size):
            blocks = torch.nn.functional.pad(x, (0, -len(x) % block_size)).view(-1, block_size)
            scales = blocks.abs().amax(1).repeat_interleave(block_size)[: len(x)]
            return reference(x, block_size) * (scales / scales)
        """,
    ),
    "no sr_ratio": (78, "solution = lambda *a: reference(*a[:8], 1, a[9])"),
    "no first frame as an image": (78, "solution = lambda *a: reference(*a[:9])"),
}


@pytest.mark.parametrize("name", _WRONG)
def test_a_shortcut_fails(name, tmp_path):
    number, source = _WRONG[name]
    expect(judge(number, write(tmp_path, source, number)), "wrong_result", "call 1")


def requests_by_hop(inputs, rank):
    """How many edges `rank` asks of each owner, and how many nodes it finds in the first hop and in all."""
    seeds, fanouts, row_ptr, _, owners = inputs[rank]
    columns, asked = torch.stack([own[3] for own in inputs]), []

    def ask_owners(edges, splits):
        asked.append(splits)
        return columns[torch.repeat_interleave(splits), edges]

    counts = [
        len(sample(seeds, hops, row_ptr, owners, len(inputs), ask_owners)[0]) - len(seeds)
        for hops in (fanouts[:1], fanouts)
    ]
    return torch.stack(asked[1:]), *counts


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_one_frontier_empties_while_its_rank_is_still_needed(ranks):
    for seed in range(5):
        inputs = drawn(64, ranks, seed)
        assert -1 in inputs[0][1]
        asked, at_first, in_all = requests_by_hop(inputs, ranks - 1)
        assert asked[0].all()
        assert not asked[1:].any()
        assert at_first == in_all > 0
        assert requests_by_hop(inputs, 0)[0].all()
