"""What defines a run: chosen from the flags when it starts, and fixed from then on."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from narrowgauge.core.errors import UserError
from narrowgauge.gemm import RECIPES
from narrowgauge.train.presets import PRESETS, Preset

EXPERTS = ("narrowgauge", "grouped_mm", "eager")
OPTIMIZERS = ("adamw", "muon", "muon_plain")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Saved with every run. Give a new field a default, so that older checkpoints still load."""

    preset: str
    recipe: str
    experts: str
    freeze_experts: bool
    steps: int
    seed: int
    # The preset's values, so that a checkpoint outlives a change to the preset.
    config: Preset
    compile: bool = False
    optimizer: str = "adamw"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Settings":
        return cls(**{**fields, "config": Preset(**fields["config"])})

    @property
    def label(self) -> str:
        label = self.recipe if self.experts == "narrowgauge" else f"transformers {self.experts}"
        label = label if self.optimizer == "adamw" else f"{label}, {self.optimizer}"
        return f"{label}, frozen experts" if self.freeze_experts else label


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The settings that the user gave. None is "not given"."""

    preset: str | None = None
    recipe: str | None = None
    experts: str | None = None
    freeze_experts: bool | None = None
    steps: int | None = None
    seed: int | None = None
    compile: bool | None = None
    optimizer: str | None = None

    def __post_init__(self) -> None:
        _check_choice("--preset", self.preset, PRESETS)
        _check_choice("--recipe", self.recipe, RECIPES)
        _check_choice("--experts", self.experts, EXPERTS)
        _check_choice("--optimizer", self.optimizer, OPTIMIZERS)
        if self.steps is not None and self.steps < 1:
            raise UserError(f"--steps must be at least 1; got {self.steps}")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise UserError(f"--seed must be from 0 to 2^64 - 1; got {self.seed}")

    def with_defaults(self, *, on_gpu: bool) -> Settings:
        preset = self.preset or ("small" if on_gpu else "tiny")
        experts = self.experts or "narrowgauge"
        recipe = self.recipe or ("fp8" if experts == "narrowgauge" else "bf16")
        if experts != "narrowgauge" and recipe != "bf16":
            raise UserError(f"--recipe {recipe} needs --experts narrowgauge; got --experts {experts}")
        if self.compile and experts == "eager":
            raise UserError("--compile needs --experts narrowgauge or grouped_mm; got --experts eager")
        return Settings(
            preset=preset,
            recipe=recipe,
            experts=experts,
            freeze_experts=bool(self.freeze_experts),
            steps=self.steps or PRESETS[preset].default_steps,
            seed=self.seed or 0,
            config=PRESETS[preset],
            compile=bool(self.compile),
            optimizer=self.optimizer or "adamw",
        )

    def check_agree_with(self, saved: Settings) -> None:
        for name, given in asdict(self).items():
            original = getattr(saved, name)
            if given is not None and given != original:
                flag = "--" + name.replace("_", "-")
                started = f"without {flag}" if original is False else f"with {flag} {original}"
                raise UserError(f"the run started {started}, which cannot change; leave {flag} out to resume")


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{flag} must be one of {', '.join(choices)}; got {value!r}")
