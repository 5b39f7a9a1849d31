"""`bench moe --sorted`: torchtitan's and Megatron's experts modules beside ours, on rows that arrive sorted.

Ours are built as a user's are, through the override or the spec, so their copies and checks are timed too.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from narrowgauge.bench import output, timing
from narrowgauge.bench.accuracy import check_errors
from narrowgauge.bench.moe.cases import Shape
from narrowgauge.core.errors import UserError

FORMAT, VERSION = "narrowgauge.bench.moe.sorted", 1
EAGER, COMPILED = "stock", "stock, compiled"
# From the stock module, which rounds to bfloat16 itself.
_TOLERANCES = {"bf16": 0.02, "fp8": 0.09}


class Rows(NamedTuple):
    x: Tensor
    counts: Tensor  # on the device
    weights: Tensor
    grad: Tensor

    @classmethod
    def draw(cls, shape: Shape, device: torch.device) -> "Rows":
        options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        scores, ids = torch.randn(shape.T, shape.E, **options).topk(shape.k)
        x, grad = (torch.randn(ids.numel(), shape.H, dtype=torch.bfloat16, **options) for _ in range(2))
        counts = ids.flatten().bincount(minlength=shape.E)
        return cls(x.requires_grad_(), counts, scores.softmax(1).flatten(), grad)


class Trainer(NamedTuple):
    build: Callable[[str | None], nn.Module]  # with a recipe, or the stock module
    call: Callable[[Any], Tensor]
    compiles: bool


class Row(NamedTuple):
    trainer: str
    experts: str
    milliseconds: float
    speedup: float  # over the quicker stock module
    error: float


def run(
    shapes: list[Shape],
    device: torch.device,
    *,
    rounds: int,
    with_compiled: bool,
    json: Path | None,
    plot: Path | None,
) -> None:
    known = {"torchtitan": _torchtitan, "megatron": _megatron}
    installed = {name: each for name, each in known.items() if importlib.util.find_spec(name)}
    if not installed:
        raise UserError("--sorted times trainers' own experts, so it needs torchtitan or megatron-core")
    console, setup = output.start(device, rounds, json, plot)
    results, ratios = [], {}
    for shape in shapes:
        measured, table = [], output.make_table([shape.name, "experts", "ms", "x stock", "from stock"])
        with output.explaining_out_of_memory(setup, shape):
            rows = Rows.draw(shape, device)
            for name, open_trainer in installed.items():
                with open_trainer(shape, rows) as trainer:
                    measured += _measure(name, trainer, rows, rounds, with_compiled)
        for row in measured:
            table.add_row(*row[:2], f"{row.milliseconds:.2f}", f"{row.speedup:.2f}", f"{row.error:.2%}")
            ratios[f"{shape.name}, {row.trainer}, {row.experts}"] = row.speedup
        console.print(table)
        results.append({"shape": shape._asdict(), "rows": [row._asdict() for row in measured]})
    if json is not None:
        output.write_json(json, FORMAT, VERSION, setup, results=results)
    if plot is not None:
        title = f"Experts on sorted rows, forward and backward: {setup.caption()}"
        output.write_plot(plot, output.draw_ratios(ratios, "speed over the quicker stock module's", title))


def _measure(name: str, trainer: Trainer, rows: Rows, rounds: int, with_compiled: bool) -> list[Row]:
    modules: dict[str, Any] = {EAGER: _filled(trainer.build(None), rows.x.device)}
    if with_compiled and trainer.compiles:
        torch.compiler.reset()
        modules[COMPILED] = torch.compile(modules[EAGER])
    stock = list(modules)
    modules |= {recipe: _filled(trainer.build(recipe), rows.x.device) for recipe in _TOLERANCES}

    def step(module: nn.Module) -> list[Tensor]:
        out = trainer.call(module)
        return [out.detach(), *torch.autograd.grad(out, [rows.x, *module.parameters()], rows.grad)]

    def results(module: nn.Module) -> dict[str, Tensor]:
        out, dx, *dws = step(module)
        return {"out": out, "x": dx, "weights": torch.cat([each.flatten() for each in dws])}

    wanted = {key: value.float() for key, value in results(modules[EAGER]).items()}
    errors = {
        key: check_errors(f"{name}, {key}", results(each), wanted, _TOLERANCES.get(key, 0.02), "stock")
        for key, each in modules.items()
    }
    del wanted
    times = timing.alternate({key: functools.partial(step, each) for key, each in modules.items()}, rounds)
    best = min(times[key] for key in stock)
    return [Row(name, key, ms, best / ms, max(errors[key].values())) for key, ms in times.items()]


def _filled(module: nn.Module, device: torch.device) -> nn.Module:
    """Ours have the stock parameters, in the stock order."""
    module.to(device, torch.bfloat16)
    generator = torch.Generator(device).manual_seed(0)
    for weight in module.parameters():
        weight.detach().normal_(std=weight.shape[-1] ** -0.5, generator=generator)
    return module


@contextlib.contextmanager
def _torchtitan(shape: Shape, rows: Rows) -> Iterator[Trainer]:
    from torchtitan.models.common import moe

    from narrowgauge.integrations import torchtitan as overrides

    is_0_3 = hasattr(moe, "GroupedExperts")
    dispatchers = importlib.import_module(
        f"torchtitan.models.common.{'' if is_0_3 else 'moe.'}token_dispatcher"
    )
    local: Any = dispatchers.LocalTokenDispatcher

    class Sorted(local):
        @dataclass(kw_only=True, slots=True)
        class Config(local.Config):
            pass

        def dispatch(self, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> tuple[Any, ...]:
            return x, counts, None

        def combine(self, y: Tensor, *_: Any) -> Tensor:
            return y

    if is_0_3:
        parts = {
            "inner_experts": moe.GroupedExperts.Config(dim=shape.H, hidden_dim=shape.I, num_experts=shape.E)
        }
    else:
        from torchtitan.models.common.linear import GroupedLinear

        linear = functools.partial(GroupedLinear.Config, group_size=shape.E)
        parts = {
            "w13": linear(in_features=shape.H, out_features=shape.I, num_linears=2),
            "w2": linear(in_features=shape.I, out_features=shape.H),
        }
    config = moe.RoutedExperts.Config(token_dispatcher=Sorted.Config(num_experts=shape.E, top_k=1), **parts)
    # Its dispatchers apply the scores, so the experts read neither them nor the ids.
    unread = rows.weights[:, None]

    def call(module: Any) -> Tensor:
        tokens = (each[None] if is_0_3 else each for each in (rows.x, unread, unread))
        return module(*tokens, rows.counts).view_as(rows.x)

    yield Trainer(
        lambda recipe: (getattr(overrides, recipe)(config) if recipe else config).build(), call, True
    )


@contextlib.contextmanager
def _megatron(shape: Shape, rows: Rows) -> Iterator[Trainer]:
    """Transformer Engine's grouped experts where it is installed, and otherwise Megatron's loop."""
    from megatron.core import parallel_state
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module

    from narrowgauge.integrations.megatron import with_experts

    config = TransformerConfig(
        num_layers=1,
        hidden_size=shape.H,
        num_attention_heads=1,
        num_moe_experts=shape.E,
        moe_ffn_hidden_size=shape.I,
        moe_grouped_gemm=HAVE_TE,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    stock = get_moe_module_spec(use_te=HAVE_TE, num_experts=shape.E, moe_grouped_gemm=HAVE_TE)
    # Its dispatchers leave the counts on the host.
    counts = rows.counts.cpu()

    def build(recipe: str | None) -> nn.Module:
        spec = with_experts(stock, config, recipe=recipe) if recipe else stock
        experts = (spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]).experts
        make = functools.partial(build_module, experts) if isinstance(experts, ModuleSpec) else experts
        return make(shape.E, config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())

    with contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel()
        stack.callback(parallel_state.destroy_model_parallel)
        yield Trainer(build, lambda module: module(rows.x, counts, rows.weights)[0], False)
