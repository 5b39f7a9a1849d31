"""Every kernel compiles for its GPUs, without one being present."""

import importlib
import pkgutil
import re
from unittest import mock

import pytest
import torch
import triton

import narrowgauge as ng
from narrowgauge.bench.comm import races
from narrowgauge.gemm import tiles
from narrowgauge.runtime.compat.versions import TESTED
from support import offline, suite_kernels
from support.adapted import Adapted
from support.dense import Dense
from support.families import FUSED, Experts
from support.layers import Layer
from support.problems import Problem, ends_of

CPU = torch.device("cpu")
BACKENDS, MOST_KERNELS = ("triton", "hopper"), {"bf16": 4, "fp8": 6, "nvfp4": 11}
IS_OLDEST_TRITON = triton.__version__.startswith(TESTED["triton"].oldest)
# Bytes of stack. Communication warps may spill a few scalars, and later Tritons spill one in SYRK's producer.
ALLOWED_SPILLS = {
    "hopper_gather_gemm": 96,
    "hopper_gemm_reduce": 96,
    "hopper_syrk_gemm": 0 if IS_OLDEST_TRITON else 8,
}
# The suite's kernels that must not spill either.
SUITE_PASSES = (
    "sum_norm_gradients",
    "pick_log_probs",
    "sum_pair_losses",
    "convolve_chunks",
    "run_delta_rule",
)
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
FP8_PRODUCTS = {
    80: r"mma\.sync\S*m16n8k16\S*\.f32\.f16\.f16",
    89: r"mma\.sync\S*\.e4m3\.e4m3",
    100: r"tcgen05\.mma\S*f8f6f4",
}


def compile_training(arch):
    with offline.compiling_for(arch) as kernels:
        for recipe in ("bf16", "fp8"):
            Problem.draw([70, 131], 256, 256, CPU).run(recipe=recipe)
        x, offs = torch.ones(256, 256, dtype=torch.bfloat16), ends_of([70, 131], CPU)
        for format, dim in (("mxfp8", -2), ("mxfp8_e5m2", -1), ("nvfp4", -1)):
            q = ng.quantize(x, format, dim=dim, offs=offs, swizzle=True)
        ng.scaled_grouped_mm(q, ng.quantize(x.expand(2, -1, -1), "mxfp4").mT, offs)
        # The rest is compiled only for the GPU with the least shared memory.
        if arch == 89:
            Problem.draw([70, 131], 256, 256, CPU, bias=True).run(recipe="bf16")
            Layer.draw(70, 256, 128, 2, 3, CPU).run()
            Experts.draw("gpt-oss", 70, 256, 128, 2, 3, CPU).run("gpt-oss")
            Adapted.draw("gemma", 70, 256, 128, 2, 3, CPU, rank=64).run("gemma", "nvfp4")
            ng.linear(x[:2], x, recipe="auto")
            ng.optim.newton_schulz(x, steps=1)
            group = offline.lone_rank(3)
            ng.comm.all_reduce(x, group=group, wire="fp8")
            ng.fused.matmul_all_reduce(x[:192], x, group=group)
    return [offline.report(kernel) for kernel in kernels]


def compile_for_other_gpus():
    return {arch: compile_training(arch) for arch in FP8_PRODUCTS}


def call_every_hopper_variant(ranks):
    Problem.draw([70, 131], 256, 256, CPU, bias=True).run(recipe="nvfp4")
    Problem.draw([70, 131], 256, 256, CPU).run(recipe="mxfp8", exact=True)
    ng.quantize(torch.ones(32, 1), "nvfp4", dim=-2, rule="torchao")
    for options in ({"rule": "four_over_six", "per_row": True}, {"seed": 1}):
        ng.quantize(torch.ones(256, 256, dtype=torch.bfloat16), "nvfp4", **options)
    for transposed in (True, False):
        Problem.draw([70, 131], 256, 256, CPU, transposed=transposed).run(recipe="mxfp4")
    for recipe in ("bf16", "fp8"):
        for dtype in (torch.bfloat16, torch.float32) if recipe == "fp8" else (torch.bfloat16,):
            for transposed in (True, False):
                problem = Problem.draw(
                    [70, 131], 256, 256, CPU, bias=not transposed, transposed=transposed, dtype=dtype
                )
                problem.run(recipe=recipe)
        with ng.backend("triton"):
            Problem.draw([70, 131], 256, 256, CPU).run(recipe=recipe)
    for rule, width in (("deepgemm", 256), ("ue8m0", 255), ("divide", 256)):
        ng.quantize(torch.ones(256, width), "fp8_1x128", rule=rule, dim=-2)
    Problem.draw([70, 131], 256, 256, CPU).run(recipe="mxfp8")
    for recipe in ("bf16", "fp8"):
        (layer := Layer.draw(70, 256, 128, 2, 3, CPU)).run(recipe=recipe)
        ng.moe.sorted_experts(layer.x, ends_of([30, 31], CPU), layer.gate_up, layer.down, recipe=recipe)
        for family in FUSED if recipe == "fp8" else ["gpt-oss", "transposed"]:
            Experts.draw(family, 70, 256, 192, 2, 3, CPU).run(family, recipe=recipe)
    for format, recipe, rank in (("mxfp4", "fp8", 16), ("fp8_128x128", "fp8", 72), ("nvfp4", "bf16", 20)):
        Adapted.draw("biased", 70, 256, 128, 2, 3, CPU, rank=rank).run("biased", format, recipe=recipe)
    Dense.draw((70,), 256, 256, rank=8).run()
    for format in (None, "fp8_128x128", "nvfp4"):
        x, w = torch.ones(2, 256, dtype=torch.bfloat16), torch.ones(256, 256, dtype=torch.bfloat16)
        ng.linear(x, w if format is None else ng.quantize(w, format), recipe="auto")
    with torch.no_grad():
        ng.moe.experts(*Layer.draw(70, 256, 128, 2, 3, CPU)[:5], recipe="nvfp4")
    ng.moe.experts(*Layer.draw(1, 256, 128, 2, 3, CPU)[:5], recipe="auto")
    a = torch.ones(8, 512, 512, dtype=torch.bfloat16)
    ng.syrk(a.repeat(2, 1, 1).mT, a.repeat(2, 1, 1), beta=1)
    ng.optim.newton_schulz(a.repeat(3, 1, 1), steps=1)
    ng.optim.newton_schulz(a[0], steps=1)
    (weight := torch.ones(2**10)).grad = torch.ones(2**10)
    with mock.patch.dict("narrowgauge.optim.clipping._LEAST_FOR_A_LAUNCH", cpu=1):
        ng.optim.clip_grad_norm_(weight, 1.0)
    call_collectives(a[0], group := offline.lone_rank(ranks))
    races._on_own_sms(a[0], a[0], group)
    with ng.backend("triton"):
        ng.fused.matmul_all_reduce(a[0], a[0], group=group)
    call_expert_parallel(70, 256, group := offline.lone_rank(2))
    with ng.backend("triton"):
        call_expert_parallel(70, 256, group)
    suite_kernels.launch_all(group)


def compile_every_hopper_variant():
    with offline.compiling_for(90) as kernels:
        # Problems this small would seldom get the tiles that are shortest of registers.
        with mock.patch.object(tiles, "fp8_block_n", return_value=256):
            call_every_hopper_variant(ranks=8)
        Problem.draw([70, 131], 128, 128, CPU, bias=True, dtype=torch.float32).run(recipe="fp8")
        Adapted.draw("nemotron", 70, 128, 128, 2, 3, CPU, rank=72).run("nemotron", "fp8_128x128")
    return [offline.report(kernel) for kernel in kernels], entry_points()


def call_collectives(x, group):
    ng.comm.all_reduce(x, group=group, wire="int8")
    ng.comm.all_to_all_v(x, torch.ones(group.size(), dtype=torch.int64), capacity=len(x), group=group)
    ng.comm.all_gather_v(x, capacity=len(x), group=group)
    ng.comm.start_all_gather(x, group=group)
    ng.fused.all_reduce_rms_norm(x, x[0], group=group)
    ng.fused.matmul_all_reduce(x, x[:1].expand(512, -1), group=group)
    for recipe in ("bf16", "fp8"):
        ng.fused.all_gather_matmul(x, x[:1].expand(512, -1), group=group, recipe=recipe)


def call_expert_parallel(tokens, capacity, group):
    layer = Layer.draw(tokens, 256, 128, 2, 3, CPU)
    for chunks in (2, 1):
        ng.comm.configure(group, chunks=chunks)
        layer.run(recipe="fp8", group=group, capacity=capacity)
    ng.moe.dispatch(*layer[:3], 4, group=group, capacity=capacity, wire="fp8")


def count_expert_parallel_compiles():
    counts, group = [], offline.lone_rank(2)
    with offline.counting_for(90) as kernels:
        for tokens, capacity in ((70, 256), (1, 2), (16, 333), (128, 1024), (333, 1001)):
            for backend in BACKENDS:
                with ng.backend(backend):
                    call_expert_parallel(tokens, capacity, group)
            counts.append(len(kernels))
    return counts


def count_collective_compiles():
    counts, group = [], offline.lone_rank(8)
    with offline.counting_for(90) as kernels:
        for rows in (128, 144, 256, 192):
            call_collectives(torch.ones(rows, 512, dtype=torch.bfloat16), group)
            counts.append(len(kernels))
    return counts


def entry_points():
    """The package's jit functions that no other one calls, except those for users' kernels."""
    from triton.runtime.jit import JITFunction

    functions = {}
    for module in pkgutil.walk_packages(ng.__path__, "narrowgauge."):
        if module.name.split(".")[1] in (
            "core",
            "quant",
            "gemm",
            "moe",
            "optim",
            "comm",
            "fused",
            "vocab",
            "suite",
        ):
            members = vars(importlib.import_module(module.name)).values()
            functions |= {f: f.src for f in members if isinstance(f, JITFunction) and f.module == module.name}
    return {
        f.__name__
        for f in functions
        if f.module not in ("narrowgauge.comm.device", "narrowgauge.suite.utils.triton_utils")
        # The activations call it, and are compiled from plain functions.
        and f.__name__ != "sigmoid"
        and not any(
            re.search(rf"\b{f.__name__}\b", source) for other, source in functions.items() if other is not f
        )
    }


def count_compiles(backend, recipe):
    weight = torch.ones(128, 128, dtype=torch.bfloat16, requires_grad=True)
    with offline.counting_for(90) as kernels, ng.backend(backend):
        ng.warm_up(weight.mT[None], recipe=recipe)
        warmed = len(kernels)
        for rows in (1, 16, 128, *range(4000, 4100)):
            x = weight.new_empty(rows, 128, requires_grad=True)
            out = ng.grouped_mm(x, weight.mT[None], ends_of([rows], CPU), recipe=recipe)
            out.backward(torch.empty_like(out))
    return warmed, len(kernels)


def count_layer_compiles():
    counts = []
    with offline.counting_for(90) as kernels:
        for tokens in (70, 1, 16, 128, 333):
            for recipe in ("bf16", "fp8"):
                Layer.draw(tokens, 256, 128, 2, 3, CPU).run(recipe=recipe)
                Adapted.draw("gemma", tokens, 256, 128, 2, 3, CPU).run("gemma", "mxfp4", recipe=recipe)
            counts.append(len(kernels))
    return counts


def count_muon_compiles():
    with offline.counting_for(90) as kernels:
        for shape in ((256, 256), (64, 512), (32, 48), (3, 400, 528), (1024, 1024)):
            ng.optim.newton_schulz(torch.ones(shape, dtype=torch.bfloat16), steps=1)
    return len(kernels)


def count_everything():
    products = {
        (backend, recipe): count_compiles(backend, recipe) for backend in BACKENDS for recipe in MOST_KERNELS
    }
    return products | {
        "comm": count_collective_compiles(),
        "muon": count_muon_compiles(),
        "moe": count_layer_compiles(),
        "parallel": count_expert_parallel_compiles(),
    }


@pytest.fixture(scope="module")
def counts():
    return offline.in_compiler_process(count_everything)


@pytest.mark.xdist_group("counts")
def test_no_token_count_compiles_anything_new_in_a_collective(counts):
    first, *later = counts["comm"]
    assert set(later) == {first}


@pytest.mark.xdist_group("counts")
def test_new_shapes_share_muons_kernels(counts):
    assert counts["muon"] == 6


@pytest.mark.xdist_group("counts")
def test_no_token_count_compiles_anything_new_in_a_layer(counts):
    first, *later = counts["moe"]
    assert set(later) == {first}


@pytest.mark.xdist_group("counts")
def test_no_token_count_or_capacity_compiles_anything_new_with_experts_over_ranks(counts):
    first, *later = counts["parallel"]
    assert set(later) == {first}


def test_every_kernel_compiles_for_hopper_and_no_gemm_or_cast_spills():
    reports, kernels = offline.in_compiler_process(compile_every_hopper_variant)
    assert {report.name for report in reports} == kernels
    for report in reports:
        name, _, stack_bytes, shared_bytes, *_ = report
        assert shared_bytes <= SHARED_MEMORY_KIB[90] * 1024, name
        # Triton's own conversion of a pair, which ptxas may miscompile. See `elements._convert_fp8`.
        assert not re.search(r"cvt\.rn\.satfinite\.e\dm\dx2\S* +%", report.ptx), name
        if re.search("gemm|_(re)?cast|micro|amax|activation|lora|frozen|fold", name) or name in SUITE_PASSES:
            assert stack_bytes <= ALLOWED_SPILLS.get(name, 0), name
    gemms = [report for report in reports if report.name.startswith("hopper") and "gemm" in report.name]
    for report, sass in zip(gemms, offline.hopper_sass(gemms), strict=True):
        # ptxas may commit and await each WGMMA alone, which silently costs speed.
        assert 0 < len(re.findall("GMMA.*gsb0", sass)) <= sass.count("GMMA.64x") / 2, report.name
        assert "UTMALDG" in sass, report.name


@pytest.fixture(scope="module")
def other_gpus():
    return offline.in_compiler_process(compile_for_other_gpus)


@pytest.mark.xdist_group("other_gpus")
@pytest.mark.parametrize("arch", FP8_PRODUCTS)
def test_the_portable_kernels_compile_for_other_gpus(arch, other_gpus):
    reports = other_gpus[arch]
    assert not any(report.name.startswith("hopper") for report in reports)
    assert max(report.shared_bytes for report in reports) <= SHARED_MEMORY_KIB[arch] * 1024
    # Triton would reach e4m3 on sm_89 by way of a truncated float16.
    assert not any("cvt.rz.f16" in report.ptx for report in reports)
    gemms = [report for report in reports if report.name == "portable_gemm"]
    assert not any(report.stack_bytes for report in gemms)
    assert any(re.search(FP8_PRODUCTS[arch], report.ptx) for report in gemms)


@pytest.mark.xdist_group("counts")
@pytest.mark.parametrize("recipe", MOST_KERNELS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_token_count_compiles_anything_after_the_warm_up(backend, recipe, counts):
    warmed, in_the_end = counts[backend, recipe]
    assert 0 < warmed == in_the_end <= MOST_KERNELS[recipe]
