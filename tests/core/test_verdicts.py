"""A remembered verdict serves only calls that the checks could not tell apart."""

import contextlib
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import narrowgauge as ng
from narrowgauge.core import replay
from narrowgauge.core.verdicts import Verdicts

X, W = torch.ones(4, 4), torch.ones(2, 2)


class Subclass(torch.Tensor):
    pass


class Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class LikeSelectiveCheckpointing(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True


@pytest.fixture
def check(monkeypatch):
    """Its verdict is new each time that it really runs."""
    monkeypatch.setattr(replay, "can_launch_on", lambda tensor: True)
    return Verdicts(lambda *_: object())


def test_other_tensors_of_the_same_layout_share_a_verdict_and_are_not_kept(check):
    x = X.clone()
    first, alive = check((x, W), "a"), weakref.ref(x)
    assert check((X, W), "b") is not first
    assert check((X,), "a") is not first
    del x
    assert alive() is None
    assert check((X + 1, W + 1), "a") is first


@pytest.mark.parametrize(
    "other",
    [
        *(W[:1], W.T, W.double(), W.to("meta"), W.to_sparse(), W._neg_view(), W.as_subclass(Subclass)),
        *(W.clone().requires_grad_(), torch._efficientzerotensor(2, 2)),
    ],
    ids=lambda _: "",
)
def test_any_other_tensor_is_checked_again(other, check):
    assert check((X, W)) is not check((X, other))


@pytest.mark.parametrize(
    "surroundings",
    [
        *(torch.no_grad, torch.inference_mode, TorchDispatchMode, Watching),
        *(LikeSelectiveCheckpointing, lambda: FakeTensorMode(allow_non_fake_inputs=True)),
        *(lambda: torch.autocast("cpu"), lambda: ng.backend("reference")),
    ],
)
def test_other_surroundings_are_checked_again(surroundings, check):
    first = check((X, W))
    with surroundings():
        assert check((X, W)) is not first
    assert check((X, W)) is first


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform", [torch.func.vmap, lambda f: lambda x: torch.jit.trace(f, x, check_trace=False)]
)
def test_a_call_under_a_transform_is_checked_again(transform, check):
    verdicts = [check((X, W))]
    transform(lambda y: verdicts.append(check((X, W))) or y + 1)(torch.ones(3))
    assert verdicts[1] is not verdicts[0]


def test_ever_new_layouts_take_bounded_memory(check):
    for size in range(600):
        check((torch.empty(size), W)), check((X, torch.empty(size)))
    assert len(check._by_shape) <= 512
    assert len(check._by_shape[X.shape]) <= 16


@pytest.mark.gpu
def test_a_product_follows_autocast_and_refuses_bad_input_after_a_good_call(device):
    x, w, offs = X.to(device), X[None].to(device), torch.tensor([4], dtype=torch.int32, device=device)
    for dtype in (torch.bfloat16, torch.float16, None) * 3:
        with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
            assert ng.grouped_mm(x, w, offs).dtype == (dtype or torch.float32)
    with pytest.raises(ValueError, match="offs must be on cuda"):
        ng.grouped_mm(x, w, offs.cpu())
