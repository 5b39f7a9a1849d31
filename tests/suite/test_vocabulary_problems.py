import math

import pytest
import torch

from narrowgauge import suite
from narrowgauge.suite.problems import _vocabulary
from support.ranks import worlds
from support.suite import call, recorded

NAMES = [
    "73_vocab_parallel_cross_entropy_loss",
    "82_vocab_parallel_log_prob_topk",
    "83_vocab_parallel_log_prob_topk_chunked",
    "84_vocab_parallel_log_prob_topk_chunked_backward",
]


@worlds(distributed=(2,))
@pytest.mark.parametrize("which", ["reference", "solution"])
@pytest.mark.parametrize("name", NAMES)
def test_they_match_the_recorded_outputs(world, name, which):
    arguments, outputs = recorded(name)
    results = world.run(call, arguments, number=int(name.partition("_")[0]), which=which)
    for got, (want,) in zip(results, outputs, strict=True):
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_no_rounding_moves_a_cut_off(ranks):
    for seed in range(20):
        draws = [suite.Draw(rank, ranks, "tiny", torch.device("cpu"), seed) for rank in range(ranks)]
        slices, targets = zip(*map(_vocabulary.draw_logits_and_target, draws), strict=True)
        rows, target = torch.cat(slices, -1).flatten(0, 1), targets[0].view(-1, 1)
        assert all(torch.equal(each, targets[0]) for each in targets)

        after_top_k = _vocabulary.filtered(rows.double(), _vocabulary.TOP_K, 1.0)
        ascending, order = after_top_k.sort()
        assert (ascending.softmax(1).cumsum(1) - (1 - _vocabulary.TOP_P)).abs().min() > 0.01
        # By position and in bfloat16, as ParallelKernelBench filters.
        by_position = ascending.bfloat16().softmax(1).cumsum(1) > 1 - _vocabulary.TOP_P
        kept = _vocabulary.filtered(rows, _vocabulary.TOP_K, _vocabulary.TOP_P) > -math.inf
        assert torch.equal(kept.gather(1, order), by_position)
        assert kept.gather(1, target).sum() == len(rows) * 7 // 8
