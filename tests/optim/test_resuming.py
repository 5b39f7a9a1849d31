"""Muon's state through torch.distributed.checkpoint and torchtitan, nested and flattened."""

import collections
import copy
import importlib.util
import pathlib
import pickle
import runpy
import types

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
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


@each_form
def test_torchs_state_loads_without_a_checkpoint_between(form):
    model = build("cpu")
    source = torch.optim.Muon([("down.weight", model.down.weight)], lr=0.1)
    train(model, source, [0])
    target = Muon([{"params": [("down.weight", model.down.weight)], "transposed": False}])
    form.get(model, target)
    form.set(model, target, form.get(model, source))
    assert [target.param_groups[0][name] for name in ("lr", "algorithm", "split")] == [0.1, "muon", 1]
    assert_all_same(target.state[model.down.weight].values(), source.state[model.down.weight].values())


def classifier_run(sort):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes, vocab_size=8))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    optimizer = Muon(sort(model), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def as_released(model):
    """The head is Muon's too."""
    return [{"params": [each for each in model.named_parameters() if each[1].requires_grad]}]


@pytest.mark.parametrize(
    "form", [None, Torch(flatten=False), Torch(flatten=True)], ids=["plain", "nested", "flattened"]
)
def test_a_run_that_was_sorted_by_its_wrappers_names_resumes_with_its_scheduler(form, tmp_path):
    model, optimizer, scheduler = classifier_run(as_released)
    train(model, optimizer, [0], scheduler)
    resumed, target, schedule = classifier_run(lambda model: param_groups(model, unwrap=False))
    if form is None:
        target.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        move(form, (model, optimizer), (resumed, target), tmp_path)
    resumed.load_state_dict(model.state_dict())
    schedule.load_state_dict(scheduler.state_dict())
    train(model, optimizer, [1, 2], scheduler)
    train(resumed, target, [1, 2], schedule)
    assert_all_same(resumed.parameters(), model.parameters())


def test_a_state_that_was_sorted_otherwise_is_refused_with_the_way_to_resume():
    model, optimizer, scheduler = classifier_run(as_released)
    train(model, optimizer, [0], scheduler)
    _, target, _ = classifier_run(param_groups)
    before = target.state_dict()
    with pytest.raises(ValueError, match=r"group 0 .* got \S*score\S* in only one .*unwrap=False"):
        target.load_state_dict(optimizer.state_dict())
    assert target.state_dict() == before


def test_groups_are_the_plain_dicts_that_they_were_made_from():
    given = {"params": [torch.nn.Parameter(torch.ones(2, 2))]}
    optimizer = Muon([given])
    assert optimizer.param_groups[0] is given
    (copied,) = pickle.loads(pickle.dumps(optimizer.param_groups))
    assert list(copied) == list(given)
    assert (copied["algorithm"], copied["split"], copied["transposed"]) == ("muon", 1, False)


def test_compiled_code_reads_the_groups():
    optimizer = Muon([torch.nn.Parameter(torch.ones(2, 2))], lr=0.5)
    scaled = torch.compile(lambda x: x * optimizer.param_groups[0]["lr"], fullgraph=True, backend="eager")
    assert scaled(torch.ones(())) == 0.5
