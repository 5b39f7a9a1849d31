import functools
import math

import pytest
import torch
import torch.nn.functional as F

import narrowgauge as ng
from narrowgauge.comm import faults
from narrowgauge.core.backend import choose_backend
from narrowgauge.vocab import filtering
from narrowgauge.vocab.passes import passes
from support.ranks import worlds
from support.synchronization import forbidding_synchronization

FILTERS = [(None, 1.0), (5, 1.0), (None, 0.7), (9, 0.8)]


def draw(*shape, dtype=torch.bfloat16, device="cpu"):
    """Logits with many ties, both zeros and -inf; targets among the twelve best; and their gradients."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator) * 2
    logits[..., ::2] = logits[..., ::2].round()
    logits[..., 1::7] = -math.inf
    logits -= logits.amax(-1, keepdim=True).round() * torch.randint(3, (*shape[:-1], 1), generator=generator)
    best = logits.topk(min(12, shape[-1])).indices
    target = best.gather(-1, torch.randint(best.shape[-1], (*shape[:-1], 1), generator=generator))[..., 0]
    return (
        logits.to(device, dtype),
        target.to(device),
        torch.randn(shape[:-1], generator=generator).to(device),
    )


def by_definition(logits, target, grad, top_k, top_p):
    x = logits.double()
    ascending = x.sort().values.contiguous()
    not_larger = torch.searchsorted(ascending, x.contiguous(), right=True)
    kept = x.shape[-1] - not_larger < float(top_k or math.inf)
    if top_p < 1:
        running = x.masked_fill(~kept, -math.inf).softmax(-1).sort().values.cumsum(-1)
        kept &= (1 - running.gather(-1, not_larger - 1) < top_p) | (not_larger == x.shape[-1])
    log_p = x.masked_fill(~kept, -math.inf).log_softmax(-1)
    slope = (F.one_hot(target, x.shape[-1]) - log_p.exp()) * kept
    return log_p.gather(-1, target[..., None])[..., 0].float(), (slope * grad[..., None]).to(logits.dtype)


def differentiate(group, logits, target, grad, function=ng.vocab.log_probs, **options):
    logits = logits.detach().requires_grad_()
    out = function(logits, target, group=group, **options)
    return out, *torch.autograd.grad(out, logits, grad)


def check(logits, target, grad, top_k, top_p):
    before = logits.clone()
    got = differentiate(None, logits, target, grad, top_k=top_k, top_p=top_p)
    torch.testing.assert_close(got, by_definition(logits, target, grad, top_k, top_p))
    assert torch.equal(logits, before)


@pytest.fixture(params=["local_top_k", "radix_select"])
def method(request, monkeypatch):
    if request.param == "radix_select":
        monkeypatch.setattr(filtering, "_MAX_LOCAL_TOP_K", 0)


@pytest.fixture(params=["reference", "triton"])
def each_backend(request, launches, dirty_memory):
    with ng.backend(request.param):
        yield
    assert bool(launches) == (request.param == "triton")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("top_k", "top_p"), FILTERS)
def test_filters_with_ties_and_strides(each_backend, device, dtype, top_k, top_p):
    logits, target, grad = draw(2, 4, 61, dtype=dtype, device=device)
    check(logits.mT.contiguous().mT[:, :-1], target[:, :-1], grad[:, :-1], top_k, top_p)


@pytest.mark.parametrize(
    ("shape", "top_k", "top_p"),
    [
        ((1,), 1, 0.5),
        ((3, 20), 19, 1.0),
        ((3, 20), 10**30, 0.9),
        ((3, 20), None, 0.0),
        ((2, 1, 2, 20), 4, 0.0),
        ((2, 700), 520, 1.0),
        ((2, 700), 520, 0.9),
        ((2, 4500), 7, 0.9),
        ((2, 4500), 0, 1.0),
        *(
            pytest.param((70, width), *each, marks=pytest.mark.gpu)
            for width in (50257, 151936)
            for each in [*FILTERS, (512, 0.9), (2000, 0.9)]
        ),
    ],
)
def test_sizes_and_extreme_filters(each_backend, device, shape, top_k, top_p):
    check(*draw(*shape, device=device), top_k, top_p)


def test_equal_logits_are_kept_together(each_backend, method, device):
    logits = torch.zeros(1, 50, dtype=torch.bfloat16, device=device)
    logits[:, ::2] = -0.0
    got = ng.vocab.log_probs(logits, torch.tensor([48], device=device), top_k=3, top_p=0.1)
    assert got.item() == pytest.approx(-math.log(50))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (4, 0.8)])
def test_bad_rows_and_targets_spoil_only_their_token(each_backend, method, device, top_k, top_p):
    logits, target, grad = draw(8, 30, device=device)
    want = by_definition(logits, target, grad, top_k, top_p)
    logits[0, 3], logits[1, 4], logits[2] = math.nan, math.inf, -math.inf
    target[3], target[4], target[5] = -1, 30, 2**40
    for got, good in zip(
        differentiate(None, logits, target, grad, top_k=top_k, top_p=top_p), want, strict=True
    ):
        assert got[:6].isnan().all()
        torch.testing.assert_close(got[6:], good[6:])


@pytest.mark.parametrize("ignored", [-100, 3])
def test_cross_entropy_is_torchs(each_backend, device, ignored):
    logits, target, grad = draw(6, 45, dtype=torch.float32, device=device)
    target[::3] = ignored
    got = differentiate(None, logits, target.int(), grad, ng.vocab.cross_entropy, ignore_index=ignored)
    want = F.cross_entropy(logits.requires_grad_(), target, reduction="none", ignore_index=ignored)
    torch.testing.assert_close(got, (want, *torch.autograd.grad(want, logits, grad)))


@pytest.mark.parametrize("ignored", [-100, 3])
def test_an_ignored_row_gets_zeros_whatever_it_holds(each_backend, device, ignored):
    logits, target, grad = draw(5, 45, device=device)
    target[:4] = ignored
    want = differentiate(None, logits, target, grad, ng.vocab.cross_entropy, ignore_index=ignored)
    logits[0], logits[1], logits[2, 7], grad[3] = -math.inf, math.nan, math.inf, math.nan
    got = differentiate(None, logits, target, grad, ng.vocab.cross_entropy, ignore_index=ignored)
    assert all(map(torch.equal, got, want))
    assert not any(each[:4].any() for each in got)


@pytest.mark.parametrize(("top_k", "top_p"), FILTERS)
def test_a_row_that_is_masked_out_of_the_loss_gets_zeros(each_backend, device, top_k, top_p):
    logits, target, grad = draw(4, 30, device=device)
    grad[:3] = 0
    _, want = by_definition(logits, target, grad, top_k, top_p)
    logits[0], logits[1], target[2] = -math.inf, math.nan, -100
    torch.testing.assert_close(differentiate(None, logits, target, grad, top_k=top_k, top_p=top_p)[1], want)


def test_no_tokens(device):
    out, grad = differentiate(None, *draw(2, 0, 9, device=device), top_k=2)
    assert (out.shape, grad.shape) == ((2, 0), (2, 0, 9))


@worlds(kernels=(3,), distributed=(2,), streams=(4,))
@pytest.mark.parametrize(("top_k", "top_p"), [*FILTERS, (30, 1.0)])
def test_each_rank_gets_the_result_and_its_slice_of_the_gradient(world, top_k, top_p):
    logits, target, grad = draw(5, 23 * world.size)
    logits[0, :23] = -math.inf
    inputs = [(part, target, grad) for part in logits.chunk(world.size, 1)]
    outs, grads = zip(*world.run(differentiate, inputs, top_k=top_k, top_p=top_p), strict=True)
    assert all(torch.equal(out, outs[0]) for out in outs)
    torch.testing.assert_close(
        (outs[0], torch.cat(grads, 1)), by_definition(logits, target, grad, top_k, top_p)
    )


@worlds(kernels=(3,), distributed=(2,))
def test_slices_of_different_widths_give_nan(world):
    inputs = [(draw(2, 9 + rank)[0], *draw(2, 9)[1:]) for rank in range(world.size)]
    assert all(out.isnan().all() for out, _ in world.run(differentiate, inputs))


def disagree_then_agree(group, logits, target, agreed, name, options):
    """What calls with `target` return, the error that ends them, and the result with `agreed` afterwards."""
    function, outs, message = functools.partial(getattr(ng.vocab, name), group=group, **options), [], None
    try:
        for _ in range(2):
            outs.append(function(logits, target).cpu())
            ng.comm.check(group)
    except ng.comm.CommError as error:
        message = str(error)
    ng.comm.reset(group)
    return outs, message, function(logits, agreed)


@worlds(kernels=(3,), distributed=(2,))
@pytest.mark.parametrize(
    ("name", "options", "other"),
    [
        ("cross_entropy", {}, 1),
        ("cross_entropy", {}, -100),
        ("log_probs", {"top_k": 5}, 2**32),
        ("log_probs", {"top_p": 0.9}, 1),
    ],
)
def test_ranks_whose_targets_differ_are_a_fault(world, name, options, other):
    logits, agreed, _ = draw(4, 8 * world.size)
    agreed[1], agreed[2] = -100, 0
    targets = agreed.repeat(world.size, 1)
    targets[-1, 2] = other
    inputs = [(part, own, agreed) for part, own in zip(logits.chunk(world.size, 1), targets, strict=True)]
    want = getattr(ng.vocab, name)(logits, agreed, **options)
    for outs, message, after in world.run(disagree_then_agree, inputs, name=name, options=options):
        assert all(out.isnan().all() for out in outs)
        assert f"ranks 0 and {world.size - 1} differ at token 2" in message
        torch.testing.assert_close(after, want, equal_nan=True)


def test_a_fault_in_any_target_spoils_every_token(each_backend, device):
    run = passes(choose_backend(device))
    logits, target, _ = draw(1, 300, 4, device=device)
    targets = target.repeat(2, 1)
    targets[1, 299] += 1
    stats = torch.stack([run.local_max_sum(logits, own, 4 * rank, None) for rank, own in enumerate(targets)])
    fault = run.compare_targets(stats, None)
    assert "ranks 0 and 1 differ at token 299" in str(faults.from_word(int(fault), 0))
    assert run.merge(stats, fault, targets[0], 4, None, 0, 1.0)[0].isnan().all()


@pytest.mark.gpu
def test_a_fault_reaches_the_host_without_a_wait(device):
    pending, word = faults.Pending(), torch.tensor(faults.TARGETS << faults.KIND_SHIFT, device=device)
    with forbidding_synchronization():
        pending.add(word * 0)
        pending.add(word)
    with pytest.raises(ng.comm.CommError, match="same targets"):
        pending.check()


def test_it_compiles_whole(device):
    def both(logits, target, group):
        filtered = ng.vocab.log_probs(logits, target, top_k=20, top_p=0.99, group=group)
        return filtered.exp() + ng.vocab.cross_entropy(logits, target, group=group)

    inputs = draw(2, 3, 40, dtype=torch.float32, device=device)
    compiled = torch.compile(
        both, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    torch.testing.assert_close(differentiate(None, *inputs, compiled), differentiate(None, *inputs, both))


def test_the_op_is_well_formed(device):
    logits, target, _ = draw(2, 3, 40, device=device)
    arguments = (logits.requires_grad_(), target.flatten(), 5, 0.9, "", 1, "reference")
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.narrowgauge.log_probs, arguments, test_utils=checks)


@pytest.mark.gpu
@pytest.mark.parametrize(("top_k", "top_p"), FILTERS)
def test_a_cuda_graph_gives_the_same_bits(device, top_k, top_p):
    logits, target, grad = draw(9, 5000, device=device)
    want = differentiate(None, logits, target, grad, top_k=top_k, top_p=top_p)
    static = torch.zeros_like(logits)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = differentiate(None, static, target, grad, top_k=top_k, top_p=top_p)
    static.copy_(logits)
    graph.replay()
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.zeros(2, 5).double()}, TypeError, "logits must be"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "V at least 1"),
        ({"target": torch.zeros(2)}, TypeError, "target must be"),
        ({"target": torch.zeros(3).long()}, ValueError, r"\(2,\); got \(3,\)"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ({"group": "world"}, TypeError, "ProcessGroup"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ng.vocab.log_probs(**{"logits": torch.zeros(2, 5), "target": torch.zeros(2).long()} | change)
