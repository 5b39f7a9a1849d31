"""The FP8 GEMM's tile width follows the weights' shape, and changes no bit."""

import pytest

import narrowgauge as ng
from narrowgauge.gemm import tiles
from narrowgauge.runtime import plans
from support.adapted import Adapted
from support.compare import assert_all_near, assert_all_same
from support.layers import TOLERANCE
from support.problems import Problem


@pytest.mark.parametrize(
    ("columns", "row_tiles", "want"),
    [
        *[(columns, None, 128) for columns in (1, 128, 384)],
        *[(columns, None, 256) for columns in (129, 256, 640, 768, 2048, 2880)],
        (2048, 4, 128),
        (2048, 16, 256),
        (768, 2048, 256),
    ],
)
def test_the_rule(columns, row_tiles, want):
    assert tiles.fp8_block_n(columns, row_tiles, 132) == want


def at_each_width(run, monkeypatch):
    results = []
    for block_n in (128, 256):
        monkeypatch.setattr(tiles, "fp8_block_n", lambda *_, block_n=block_n: block_n)
        plans.forget()
        with ng.backend("hopper"):
            results.append(run())
    plans.forget()
    assert_all_same(*results)
    return results[0]


@pytest.mark.hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"), [([0, 1, 700, 0, 129], 72, 392), ([9000, 63, 0, 8000], 1152, 640)]
)
def test_ragged_groups_get_the_same_bits(
    sizes, inputs, outputs, transposed, device, monkeypatch, dirty_memory
):
    problem = Problem.draw(sizes, inputs, outputs, device, bias=True, transposed=transposed)
    got = at_each_width(lambda: problem.run(recipe="fp8"), monkeypatch)
    assert_all_near(got, problem.exact(), 0.04)


@pytest.mark.hopper
@pytest.mark.parametrize("rank", [16, 72])
def test_ragged_adapters_get_the_same_bits(rank, device, monkeypatch, dirty_memory):
    tuned = Adapted.draw("biased", 300, 384, 128, 5, 2, device, rank=rank)
    got = at_each_width(lambda: tuned.run("biased", "fp8_128x128"), monkeypatch)
    assert_all_near(got, tuned.exact("biased", "fp8_128x128"), TOLERANCE["fp8"])
