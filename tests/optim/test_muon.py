import copy
import inspect
import io
import math
import re

import numpy as np
import pytest
import torch
from torch import nn

from narrowgauge.optim import Muon, batching, heuristics, newton_schulz
from narrowgauge.optim.matrices import SCALES
from support.compare import assert_all_near, assert_all_same, assert_near, assert_same_bits
from support.problems import gaussian


def parameters(*shapes, device, dtype=torch.float32):
    return [nn.Parameter(gaussian(*shape, device=device, dtype=dtype) / 100) for shape in shapes]


def take_steps(optimizer, seeds, scheduler=None):
    """Returns how each parameter changed."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    before = [weight.detach().clone() for weight in weights]
    for seed in seeds:
        for weight in weights:
            weight.grad = gaussian(*weight.shape, device=weight.device, dtype=weight.dtype, seed=seed + 1)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return [weight.detach() - old for weight, old in zip(weights, before, strict=True)]


def test_its_arguments_and_defaults_begin_with_torchs():
    theirs, ours = (
        [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (torch.optim.Muon, Muon)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.any_kernel
@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "nesterov": False,
            "momentum": 0.3,
            "adjust_lr_fn": "match_rms_adamw",
            "weight_decay": 9,
            "ns_steps": 3,
        },
    ],
)
def test_it_steps_as_torchs_does(options, backend, device):
    theirs, ours = (
        kind(parameters((24, 70), (70, 24), device=device), lr=0.02, **options)
        for kind in (torch.optim.Muon, Muon)
    )
    assert_all_near(take_steps(ours, range(2)), take_steps(theirs, range(2)), 0.03)
    buffers = (
        [state["momentum_buffer"] for state in optimizer.state.values()] for optimizer in (ours, theirs)
    )
    assert_all_near(*buffers, 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_a_tensor_lr_and_a_scheduler(dtype, device):
    changes = []
    for kind in (Muon, torch.optim.Muon):
        optimizer = kind(parameters((24, 70), device=device, dtype=dtype), lr=torch.tensor(0.1))
        changes.append(
            take_steps(optimizer, range(4), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 8))
        )
    assert_all_near(*changes, 0.04)


@pytest.mark.parametrize(
    ("first", "second"), [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon), (Muon, Muon)]
)
def test_state_moves_in_both_directions(first, second, device):
    source = first(parameters((24, 70), device=device), lr=0.02, momentum=0.8)
    take_steps(source, range(2))
    torch.save(source.state_dict(), file := io.BytesIO())
    target = second(copy.deepcopy(source.param_groups[0]["params"]))
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_all_near(take_steps(target, [2]), take_steps(source, [2]), 0 if first is second else 0.03)


@pytest.mark.parametrize("name", SCALES)
def test_a_scale_that_torch_has_moves_in_both_directions(name, device):
    ours = Muon(parameters((12, 70), device=device), adjust_lr_fn=name, weight_decay=0)
    try:
        saved = ours.state_dict()["param_groups"][0]["adjust_lr_fn"]
        theirs = torch.optim.Muon(parameters((12, 70), device=device), adjust_lr_fn=saved, weight_decay=0)
    except ValueError:
        assert name in ("spectral", "unit_rms_norm", "spectral_unclamped")
        pytest.skip("this torch has no such scale")
    other = Muon(parameters((12, 70), device=device))
    other.load_state_dict(theirs.state_dict())
    for optimizer in (theirs, ours):
        optimizer.load_state_dict(ours.state_dict())
    assert ours.param_groups[0]["adjust_lr_fn"] == name
    want = take_steps(theirs, [0])
    for optimizer in (ours, other):
        assert_all_near(take_steps(optimizer, [0]), want, 0.03)


def test_it_has_every_scale_that_torch_names():
    (line,) = (line for line in torch.optim.Muon.__doc__.splitlines() if "adjust_lr_fn (str" in line)
    assert {"original"} < set(re.findall(r'"(\w+)"', line)) <= set(SCALES)


def test_a_group_is_still_the_callers_and_has_all_options():
    group = {"params": parameters((8, 5), device="cpu")}
    optimizer = Muon([group])
    group["lr"], optimizer.param_groups[0]["momentum"] = 0, 0.5
    assert not take_steps(optimizer, [0])[0].any()
    assert group["momentum"] == 0.5
    optimizer.load_state_dict(optimizer.state_dict())
    for each in (optimizer, copy.deepcopy(optimizer), Muon(optimizer.param_groups)):
        (live,) = each.param_groups
        assert (live["algorithm"], live.get("split"), live.copy()["transposed"]) == ("muon", 1, False)
        assert type(live) is dict
        assert set(live) == {"params", *each.defaults} - {"differentiable"}
    # Wrappers rebuild the groups from their items.
    optimizer.param_groups = [dict(optimizer.param_groups[0], lr=0.1)]
    assert take_steps(optimizer, [0])[0].any()
    optimizer.load_state_dict(torch.optim.Muon(group["params"], lr=0.3).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.3


def test_torchs_state_leaves_our_options_alone_and_wrong_states_are_refused():
    weights = parameters((24, 70), device="cpu")
    ours = Muon([{"params": weights, "split": 2}], extra_scale_factor=3)
    ours.load_state_dict(torch.optim.Muon(weights, lr=0.5).state_dict())
    assert [ours.param_groups[0][name] for name in ("lr", "split", "extra_scale_factor")] == [0.5, 2, 3]
    with pytest.raises(ValueError, match="format version 2; this narrowgauge reads 1"):
        ours.load_state_dict(ours.state_dict() | {"narrowgauge_version": 2})
    with pytest.raises(ValueError, match="group 0 must be 'muon' in the state too; got 'adamw'"):
        ours.load_state_dict(torch.optim.AdamW(weights).state_dict())
    other = Muon(parameters((24, 7), device="cpu"))
    take_steps(other, [0])
    ours.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"its parameter's shape, \(24, 70\), on cpu; got \(24, 7\)"):
        take_steps(ours, [0])


def test_our_options_are_saved_only_when_they_are_used():
    weights = parameters((24, 70), device="cpu")
    plain, fused = Muon(weights), Muon([{"params": weights, "split": 2}])
    assert plain.state_dict()["param_groups"] == torch.optim.Muon(weights).state_dict()["param_groups"]
    states = fused.state_dict(), plain.state_dict()
    for optimizer, state in zip((plain, fused), states, strict=True):
        optimizer.load_state_dict(state)
    assert (plain.param_groups[0]["split"], fused.param_groups[0]["split"]) == (2, 1)


@pytest.mark.any_kernel
def test_numpy_numbers_are_numbers(backend, device):
    numpys = {"lr": np.float32(0.5), "ns_steps": np.int64(1), "extra_scale_factor": np.float64(2)}
    pythons = {name: value.item() for name, value in numpys.items()}
    assert_all_same(
        *(take_steps(Muon(parameters((8, 5), device=device), **o), [0]) for o in (numpys, pythons))
    )


@pytest.mark.any_kernel
def test_the_buffer_and_the_gradient_are_not_normalized(backend, device):
    (weight,) = parameters((8, 5), device=device, dtype=torch.bfloat16)
    weight.grad, version = torch.ones_like(weight), weight._version
    optimizer = Muon([weight], momentum=0.9, nesterov=False)
    optimizer.step()
    assert (optimizer.state[weight]["momentum_buffer"] == 0.1).all()
    assert (weight.grad == 1).all()
    assert weight._version > version


@pytest.mark.any_kernel
@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_and_fused_weights_step_as_their_logical_matrices(transposed, backend, device):
    experts = 3 if backend == "triton" and device.type == "cpu" else 8
    grad = gaussian(experts, 2 * 96, 64, device=device, dtype=torch.float32)
    grad[0] *= 0
    grad[1] *= 1e6
    weight = nn.Parameter(torch.zeros_like(grad.mT.contiguous() if transposed else grad))
    weight.grad = grad.mT.contiguous() if transposed else grad
    Muon([{"params": [weight], "split": 2, "transposed": transposed}], lr=1, momentum=0).step()
    got = (weight.mT if transposed else weight).unflatten(1, (2, 96)).flatten(0, 1)
    assert not got[:2].any()
    for update, matrix in zip(got[2:], grad.view(-1, 96, 64)[2:].cpu(), strict=True):
        assert_near(
            update,
            -math.sqrt(96 / 64)
            * torch.optim._muon._zeropower_via_newtonschulz(matrix, (3.4445, -4.775, 2.0315), 5, 1e-7),
            0.04,
        )


@pytest.mark.parametrize(
    ("mode", "scales"),
    [
        (None, [2**0.5, 1]),
        ("shape_scaling", [2**0.5, 1]),
        ("match_rms_adamw", [1.6, 0.2 * 32**0.5]),
        ("spectral", [8, 32**0.5]),
        ("unit_rms_norm", [2**0.5, 0.5]),
        ("spectral_unclamped", [2**0.5, 0.5]),
    ],
)
def test_scales_follow_each_logical_matrix(mode, scales, device):
    weight = nn.Parameter(torch.ones(72, 32, device=device))
    weight.grad = gaussian(72, 32, device=device, dtype=torch.float32)
    group = {"params": [weight], "split": (64, 8), "ns_coefficients": "quintic"}
    Muon([group], lr=0.5, momentum=0, adjust_lr_fn=mode, extra_scale_factor=3).step()
    for got, grad, scale in zip(weight.split([64, 8]), weight.grad.split([64, 8]), scales, strict=True):
        assert_near(got, 0.95 - 1.5 * scale * newton_schulz(grad, coefficients="quintic"), 1e-6)


def test_equal_shapes_share_batches_that_fit_the_workspace(device, monkeypatch):
    shapes, batches, run = [(5, 16, 32), (32, 16), (16, 16), (3, 32, 16), (0, 16, 32)], [], batching._run
    want = [take_steps(Muon(parameters(shape, device=device)), [0])[0] for shape in shapes]
    monkeypatch.setattr(
        batching, "_run", lambda *args: batches.append([len(s.source) for s in args[0]]) or run(*args)
    )
    monkeypatch.setattr(heuristics, "WORKSPACE_BYTES", 4 * 2 * (3 * 16 * 32 + 5 * 16 * 16))
    assert_all_near(take_steps(Muon(parameters(*shapes, device=device)), [0]), want, 0.02)
    assert batches == [[3], [2, 1], [3], [1]]


def test_an_adamw_group_is_torchs_adamw(device):
    def weights():
        strided = nn.Parameter(parameters((6, 9), device=device)[0].detach().T)
        return [{"params": parameters((7,), (5, 3), device=device)}, {"params": [strided]}]

    ours = Muon([group | {"algorithm": "adamw", "betas": (0.8, 0.9)} for group in weights()], lr=0.1)
    theirs = torch.optim.AdamW(weights(), lr=0.1, betas=(0.8, 0.9), weight_decay=0.1)
    assert_all_near(take_steps(ours, range(3)), take_steps(theirs, range(3)), 1e-5)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_all_near(take_steps(ours, [3]), take_steps(theirs, [3]), 1e-5)


def test_a_closure_a_copy_and_a_missing_gradient(device):
    used, unused = parameters((8, 5), (8, 5), device=device)
    optimizer, before = Muon([used, unused], use_syrk=False), unused.detach().clone()
    assert optimizer.step(lambda: used.sum().backward() or "loss") == "loss"
    assert_same_bits(unused, before)
    assert list(optimizer.state) == [used]
    assert_all_same(take_steps(copy.deepcopy(optimizer), [0]), take_steps(optimizer, [0]))


def test_a_sparse_gradient_is_refused_before_anything_changes():
    first, second = parameters((8, 5), (8, 5), device="cpu")
    first.grad, second.grad, before = torch.ones(8, 5), torch.ones(8, 5).to_sparse(), first.detach().clone()
    with pytest.raises(RuntimeError, match="gradients must be dense"):
        Muon([{"params": [first]}, {"params": [second]}]).step()
    assert_same_bits(first, before)


@pytest.mark.gpu
def test_a_cuda_graph_replays_steps_with_a_new_lr(device):
    def make():
        *matrices, gain = parameters((256, 100), (40, 512, 1024), (7,), device=device)
        groups = [{"params": matrices}, {"params": [gain], "algorithm": "adamw"}]
        optimizer = Muon(groups, lr=torch.tensor(0.1, device=device))
        take_steps(optimizer, range(3))
        return optimizer, [*matrices, gain]

    (captured, got), (eager, want), graph = make(), make(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for optimizer in (captured, eager):
        optimizer.param_groups[0]["lr"].fill_(0.5)
    graph.replay()
    eager.step()
    assert_all_near(got, want, 1e-6)


MATRIX = nn.Parameter(torch.ones(6, 4))


@pytest.mark.parametrize(
    ("group", "options", "error", "message"),
    [
        (
            {"params": [("norm", torch.ones(6))]},
            {},
            ValueError,
            r'got norm of shape \(6,\); put it in .*"adamw"',
        ),
        ({"params": [torch.ones(2, 2, 2, 2)]}, {}, ValueError, "Muon needs matrices or stacks of them"),
        (
            {"params": [torch.ones(6, 4).to_sparse()]},
            {},
            ValueError,
            "is sparse; give it to another optimizer",
        ),
        ({"params": [torch.ones(6, 4).cfloat()]}, {}, TypeError, "got torch.complex64"),
        ({"split": 4}, {}, ValueError, "split=4 does not divide the 6 outputs"),
        ({"split": (4, 2), "transposed": True}, {}, ValueError, "does not divide the 4 outputs"),
        ({"split": (7, -1)}, {}, ValueError, "split must be a number of equal parts"),
        ({"algorithm": "sgd"}, {}, ValueError, "'muon', 'adamw'; got 'sgd'"),
        ({"algorithm": "adamw", "betas": (0.9, 1)}, {}, ValueError, "betas must be two numbers"),
        ({"algorithm": "adamw", "maximize": True}, {}, ValueError, "Muon has no maximize"),
        ({}, {"lr": -1}, ValueError, "lr must be finite and at least 0; got -1"),
        ({}, {"lr": torch.ones(2)}, ValueError, "a tensor lr must hold one value"),
        ({}, {"adjust_lr_fn": "rms"}, ValueError, "'spectral', .*; got 'rms'"),
        ({}, {"ns_steps": 100}, ValueError, "from 0 to 99"),
        ({}, {"use_syrk": True}, ValueError, "cpu is not an NVIDIA GPU; leave use_syrk out"),
    ],
)
def test_bad_input_is_refused_at_construction(group, options, error, message):
    with pytest.raises(error, match=message):
        Muon([{"params": [MATRIX]} | group], **options)
