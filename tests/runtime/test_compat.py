"""Private names have one home, the installed libraries have them all, and we get by without them."""

import ast
import collections
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import narrowgauge
from narrowgauge.runtime.compat.audit import audit
from narrowgauge.runtime.compat.subclasses import no_torch_function
from narrowgauge.runtime.compat.versions import TESTED, Range

SOURCE, CHECKOUT = Path(narrowgauge.__file__).parent, Path(__file__).parents[2]
OUTSIDE = [path for path in SOURCE.rglob("*.py") if "compat" not in path.relative_to(SOURCE).parts]
# NamedTuple's, the standard library's, the hooks that nn.Module has us override, transformers' and PEFT's.
NOT_TORCHS = {
    "_replace",
    "_asdict",
    "_fields",
    "_exit",
    "_apply",
    "_load_from_state_dict",
    "_save_to_state_dict",
}
NOT_TORCHS |= {"_experts_implementation", "_apply_gate", "_apply_post_expert_norm"}
NOT_TORCHS |= {"_keep_in_fp32_modules_strict", "_did_swap_in_out_features"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def foreign_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names):
                if re.match(r"(torch|triton)\.(.*\.)?_[^_]|triton\.(backends|runtime)", path):
                    yield path


def test_no_private_name_of_torch_or_triton_is_used_elsewhere():
    trees = {path: ast.parse(path.read_bytes()) for path in OUTSIDE}
    ours = NOT_TORCHS.union(*map(defined_names, trees.values()))
    found = {
        (str(path.relative_to(SOURCE)), name) for path in trees for name in foreign_names(trees[path], ours)
    }
    assert not found


def test_that_search_finds_them():
    tree = ast.parse("import torch._dynamo\nfrom torch.a import _b, c\nfrom d import _e\nx._version, x._own")
    assert set(foreign_names(tree, {"_own"})) == {"torch._dynamo", "torch.a._b", "_version"}


def test_the_installed_libraries_have_every_name():
    assert not [*map(str, audit())]


def test_a_parameter_still_disables_torch_function():
    assert no_torch_function is torch._C._disabled_torch_function_impl


AUDIT = """
import importlib, pkgutil
from narrowgauge.runtime import compat
from narrowgauge.runtime.compat import audit, lookup

audit.audit()
audited = set(lookup._declared)
for module in pkgutil.iter_modules(compat.__path__):
    importlib.import_module(f"{compat.__name__}.{module.name}")
assert set(lookup._declared) == audited, set(lookup._declared) - audited
"""


def test_the_audit_covers_names_whose_modules_nothing_has_imported_yet():
    done = subprocess.run([sys.executable, "-c", AUDIT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", TESTED)
def test_the_tested_range_is_that_of_the_two_stacks(name):
    def pinned(file):
        return re.search(rf"^{name}==(\d+\.\d+)", (CHECKOUT / file).read_text(), re.M)[1]

    assert TESTED[name] == Range(pinned("constraints.txt"), pinned("constraints-newest.txt"))


def test_the_package_asks_for_the_oldest_of_each_range():
    asked = dict(re.findall(r"^(\w+)>=([\d.]+)", "\n".join(importlib.metadata.requires("narrowgauge")), re.M))
    assert all(asked[name] == TESTED[name].oldest for name in ("torch", "triton", "transformers"))


@pytest.mark.parametrize(
    ("version", "is_inside"),
    [
        ("2.10.9", False),
        ("2.11.0+cu130", True),
        ("2.16.3", True),
        ("2.17.0.dev20270101", False),
        ("2.2", False),
    ],
)
def test_a_range_goes_by_major_and_minor_numbers(version, is_inside):
    assert (version in Range("2.11", "2.16")) == is_inside


JOB = """
import json, pkgutil, sys, warnings
import torch, torch.distributed as dist

def without_private_names(path, resolve=pkgutil.resolve_name):
    if sys.argv[1] == "without" and ("._" in path or ":_" in path or "foreach" in path):
        raise AttributeError(path)
    return resolve(path)

pkgutil.resolve_name = without_private_names
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import narrowgauge as ng, narrowgauge.cli, narrowgauge.integrations.fsdp
    on_import = len([each for each in caught if "Missing" in each.category.__name__])
    layer = ng.moe.MoE(128, 128, 4, 2, device=device)
    optimizer, losses = ng.optim.Muon(ng.optim.param_groups(layer)), []
    for _ in range(4):
        with ng.moe.cast_weights("reuse"):
            loss = sum(layer(torch.randn(9, 128, device=device)).square().sum() for _ in range(2))
        ng.comm.all_reduce(loss.cpu()).backward()
        losses.append([loss.item(), ng.optim.clip_grad_norm_(layer.parameters(), 1.0).item()])
        optimizer.step(), optimizer.zero_grad()
    try:
        torch.func.grad(lambda x: ng.linear(x, x).sum())(torch.ones(16, 16, device=device))
    except NotImplementedError as error:
        refusal = str(error)
said = [str(each.message) for each in caught if "Missing" in each.category.__name__]
print(json.dumps([losses, on_import, refusal, said]))
"""


def test_without_any_private_name_a_job_gets_the_same_results_and_one_warning_for_each():
    def run(how):
        done = subprocess.run([sys.executable, "-c", JOB, how], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    (wanted, _, refusal, silence), (losses, on_import, same_refusal, said) = run("with"), run("without")
    assert [*map(pytest.approx, wanted[:2])] == losses[:2]
    # On a GPU the stand-ins round otherwise, which in time moves a weight to the next FP8 value.
    assert [pytest.approx(step, rel=1e-3 if torch.cuda.is_available() else 1e-6) for step in wanted] == losses
    assert (silence, on_import, same_refusal) == ([], 0, refusal)
    assert set(collections.Counter(said).values()) == {1}
    assert "the installed torch has no torch.Tensor._is_zerotensor, so every call" in "\n".join(said)
