"""Muon's state through torch.distributed.checkpoint and torchtitan, nested and flattened."""

import collections
import copy
import importlib.util
import pathlib
import runpy
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as torch_state

from narrowgauge.optim import Muon, param_groups
from support.compare import assert_all_near, assert_all_same
from support.problems import gaussian

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Torch:
    def __init__(self, flatten):
        self.options = torch_state.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def get(self, model, optimizer):
        return torch_state.get_optimizer_state_dict(model, optimizer, options=self.options)

    def set(self, model, optimizer, state):
        torch_state.set_optimizer_state_dict(model, optimizer, state, options=self.options)


class Titan:
    @property
    def utils(self):
        """By its file, since torchtitan's packages import dependencies that only one of our stacks has."""
        (root,) = importlib.util.find_spec("torchtitan").submodule_search_locations
        (file,) = pathlib.Path(root).glob("components/optim*/utils.py")
        return types.SimpleNamespace(**runpy.run_path(str(file)))

    def get(self, _, optimizer):
        self.utils.init_optim_state(optimizer)
        return self.utils.get_flat_optim_state_dict(optimizer)

    def set(self, _, optimizer, state):
        self.utils.load_flat_optim_state_dict(optimizer, state)


each_form = pytest.mark.parametrize(
    "form", [Torch(flatten=False), Torch(flatten=True), Titan()], ids=["nested", "flattened", "torchtitan"]
)


def build(device):
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(7, 8), "gate_up_proj": nn.Linear(8, 70), "down": nn.Linear(70, 24)}
    return nn.Sequential(collections.OrderedDict(layers)).to(device)


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        for weight in model.parameters():
            weight.grad = gaussian(*weight.shape, device=weight.device, dtype=weight.dtype, seed=step)
        optimizer.step()
        model.zero_grad()
        if scheduler is not None:
            scheduler.step()


def move(form, source, target, folder):
    """Each is a model and its optimizer."""
    dcp.save(form.get(*source), checkpoint_id=folder, no_dist=True)
    dcp.load(state := form.get(*target), checkpoint_id=folder, no_dist=True)
    form.set(*target, state)


@each_form
def test_a_run_that_resumes_twice_has_the_weights_of_one_that_never_stopped(form, device, tmp_path):
    def start(model):
        optimizer = Muon(param_groups(model, lr=0.02), lr=0.1, adjust_lr_fn="unit_rms_norm")
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    steady, optimizer, scheduler = start(build(device))
    train(steady, optimizer, range(3), scheduler)
    model, optimizer, scheduler = start(build(device))
    for step in range(3):
        train(model, optimizer, [step], scheduler)
        stopped = model, optimizer
        model, optimizer, scheduler = start(copy.deepcopy(model))
        move(form, stopped, (model, optimizer), tmp_path / str(step))
    assert_all_same(model.parameters(), steady.parameters())
    assert [group["split"] for group in optimizer.param_groups] == [1, 2, 1, 1]


@each_form
@pytest.mark.parametrize(("first", "second"), [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_a_checkpoint_moves_between_torchs_muon_and_ours(first, second, form, device, tmp_path):
    model = build(device)
    source = first([("down.weight", model.down.weight)], lr=0.1, momentum=0.8)
    train(model, source, range(2))
    resumed, before = copy.deepcopy(model), model.down.weight.detach().clone()
    target = second([("down.weight", resumed.down.weight)])
    move(form, (model, source), (resumed, target), tmp_path)
    train(model, source, [2])
    train(resumed, target, [2])
    assert_all_near([resumed.down.weight - before], [model.down.weight - before], 0.05)


def test_a_state_whose_parameters_were_sorted_otherwise_resumes_as_it_was_saved():
    def fresh():
        torch.manual_seed(0)
        return torch.nn.ModuleDict({"body": torch.nn.Linear(8, 8), "head": torch.nn.Linear(8, 4, bias=False)})

    def step(model, optimizer):
        model.head(model.body(torch.eye(8))).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()

    # As `param_groups` once did under a wrapper, this gives the head to Muon.
    model = fresh()
    weight, bias, head = model.named_parameters()
    optimizer = Muon([{"params": [weight, head]}, {"params": [bias], "algorithm": "adamw"}])
    step(model, optimizer)
    (copied := fresh()).load_state_dict(model.state_dict())
    resumed = Muon(param_groups(copied))
    assert len(resumed.param_groups) == 3
    with pytest.warns(UserWarning, match="in other groups"):
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer), step(copied, resumed)
    assert all(map(torch.equal, copied.parameters(), model.parameters()))


def test_a_group_still_passes_for_the_dict_that_it_was_made_from():
    given = {"params": [torch.nn.Parameter(torch.ones(2, 2))]}
    (group,) = Muon([given]).param_groups
    given["lr"] = 0.5
    assert isinstance(group, dict)
    assert {**group}["lr"] == dict(group)["lr"] == copy.deepcopy(group)["lr"] == 0.5
    assert (group["split"], group.get("algorithm"), "transposed" in group) == (1, "muon", True)
    assert torch.optim.SGD([group]).param_groups[0]["lr"] == 0.5
