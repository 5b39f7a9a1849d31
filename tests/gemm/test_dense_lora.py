"""A frozen dense layer with an adapter in its epilogues, against float64 on the decoded weight."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from support.adapted import SCALE, STORED
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.dense import ADAPTER_TOLERANCE, LEAVES, Dense, exact, ours
from support.ops import opcheck_calls
from support.synchronization import forbidding_synchronization


@pytest.mark.replayed
@pytest.mark.parametrize(
    ("format", "recipe", "rank", "tolerance"),
    [("fp8_128x128", "fp8", 8, 0.04), ("nvfp4", "fp8", 72, 0.05), ("mxfp4", "bf16", 5, 0.005)],
)
def test_the_output_and_every_gradient(format, recipe, rank, tolerance, backend, launches):
    Dense.draw((2, 70), 160, 288, rank, format).check(tolerance, recipe=recipe)
    assert backend == "reference" or "lora_shrink" in launches


@pytest.mark.any_kernel
@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4", "nvfp4a16"])
def test_no_scale_of_a_recipe_reaches_the_adapters_term(recipe, backend):
    def apart(x, weight, bias, a, b):
        return ng.linear(x, weight, bias, recipe=recipe) + SCALE * x.double() @ (b.double() @ a.double()).T

    dense = Dense.draw((70,), format="nvfp4")
    assert_all_near(dense.run(recipe=recipe), dense.run(apart), ADAPTER_TOLERANCE)


@pytest.mark.any_kernel
def test_a_few_tokens_stream_the_weight(backend, launches):
    Dense.draw((2, 1)).check(0.005, recipe="auto")
    assert backend == "reference" or "few_rows_gemm" in launches


@given(
    st.lists(st.integers(1, 6), max_size=3),
    st.tuples(st.integers(1, 6), st.integers(1, 6)),
    st.integers(4, 20),
    st.sampled_from(STORED),
)
def test_any_shape_and_format(leading, blocks, rank, format):
    dense = Dense.draw(leading, 32 * blocks[0], 32 * blocks[1], rank, format)
    # A single token's few sums can nearly cancel, so these are looser.
    assert_all_near(dense.run(), dense.run(exact), 0.1)


@pytest.mark.replayed
def test_strides_change_no_bit(backend):
    dense = Dense.draw((3, 10))
    turned = {name: getattr(dense, name).mT.contiguous().mT for name in ("x", "a", "b", "grad")}
    assert_all_same(dense._replace(**turned).run(), dense.run())


def test_column_major_rows_and_a_broadcast_gradient(backend):
    dense = Dense.draw((40,))
    dense = dense._replace(x=dense.x.T.contiguous().T, grad=dense.grad[0].expand(40, -1))
    assert_all_near(dense.run(), dense.run(exact), 0.06)


def test_each_gradient_alone_is_the_same(backend):
    dense = Dense.draw((40,))
    assert_all_same([dense.run(trained=[name])[1] for name in LEAVES], dense.run()[1:])


def test_a_new_adapter_changes_nothing(backend):
    """B starts as zeros, and DPO subtracts the base model's log-probabilities."""
    x, weight, bias, a, b, _ = Dense.draw((140,))
    assert torch.equal(ours(x, weight, bias, a, torch.zeros_like(b)), ng.linear(x, weight, bias))


@pytest.mark.any_kernel
@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_tokens_give_zero_gradients(leading, backend):
    dense = Dense.draw(leading)
    results = dense.run()
    assert [each.shape for each in results] == [each.shape for each in dense.run(exact)]
    assert not any(each.any() for each in results)


def test_a_nan_stays_in_its_token(backend):
    dense = Dense.draw((20,))
    want = dense.run()[0]
    dense.x[7, 3], want[7] = torch.nan, torch.nan
    assert_same_bits(dense.run()[0], want)


def test_tiny_gradients_reach_the_adapter(backend):
    dense = Dense.draw((40,))
    dense._replace(grad=dense.grad * 2.0**-40).check()


def test_it_compiles_and_is_recomputed():
    dense = Dense.draw((2, 9))
    want = dense.run()
    torch.compiler.reset()
    assert_all_same(dense.run(torch.compile(ours, fullgraph=True)), want)
    assert_all_same(dense.run(functools.partial(checkpoint, ours, use_reentrant=False)), want)
    assert opcheck_calls(dense.run) == ["grouped_mm", "grouped_mm_backward"]


@pytest.mark.gpu
def test_repeats_give_the_same_bits_without_waiting_for_the_gpu():
    dense = Dense.draw((4, 1000), 2048, 512, 8)
    want = dense.run()
    assert_near(want[3], dense.run(exact)[3], ADAPTER_TOLERANCE)
    with forbidding_synchronization():
        repeats = [dense.run() for _ in range(4)]
    for each in repeats:
        assert_all_same(each, want)


def test_factors_that_do_not_fit_are_named():
    x, weight, bias, a, b, _ = Dense.draw((4,))
    with pytest.raises(ValueError, match=r"A must have shape \(r, K=160\); got \(5, 128\)"):
        ours(x, weight, bias, a[:, :128], b)
    with pytest.raises(ValueError, match=r"B must have shape \(N=96, r=5\); got \(96, 4\)"):
        ours(x, weight, bias, a, b[:, :4])
    with pytest.raises(TypeError, match="x, beside an adapter, must be"):
        ours(x.half(), weight, bias, a, b)
