"""Which of a checkpoint's tensors make each parameter of a model. Only the files' headers are read."""

import collections
import re
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    rename_source_key,
)

from narrowgauge.core import checkpoint_layouts
from narrowgauge.core.checkpoint_layouts import StoredWeight
from narrowgauge.core.errors import printable
from narrowgauge.core.tensor_files import Checkpoint, StoredTensor
from narrowgauge.integrations.transformers.layers import Layout
from narrowgauge.integrations.transformers.switching import find_experts

# Servers cast activations and the KV cache by these. Training takes its scales from the values.
_SERVING_SCALES = ("input_scale", "input_global_scale", "activation_scale", ".k_scale", ".v_scale")
_ONE_EXPERT = re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
_UNSTACKED = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}


class Stack(NamedTuple):
    """A parameter that we read ourselves: a stack of experts, or a dense layer's one matrix."""

    shape: tuple[int, ...]  # (E, N, K) or (N, K)
    matrices: list[list[StoredWeight]]  # for each expert, its matrix, or its gate and its up
    is_transposed: bool = False  # the module holds (E, K, N)

    @property
    def format(self) -> str | None:
        return self.matrices[0][0].format

    def experts(self, start: int, stop: int) -> "Stack":
        return self._replace(shape=(stop - start, *self.shape[1:]), matrices=self.matrices[start:stop])


class Match(NamedTuple):
    stacks: dict[str, Stack]  # by the model's names
    # By the checkpoint's names, for transformers to place. A narrow one is decoded first.
    others: dict[str, StoredTensor | StoredWeight]
    conversions: tuple[
        WeightTransform, ...
    ] = ()  # those of transformers that lead from the checkpoint to the model

    @property
    def needs_our_reader(self) -> bool:
        return bool(self.stacks) or any(isinstance(each, StoredWeight) for each in self.others.values())


class _Target(NamedTuple):
    """Where a weight goes in the model."""

    name: str
    part: int = 0
    parts: int = 1
    operations: tuple[ConversionOps, ...] = ()  # transformers' conversions
    is_one_expert: bool = False


class Matcher:
    def __init__(
        self,
        model: PreTrainedModel,
        checkpoint: Checkpoint,
        *,
        has_blocks: bool,
        key_mapping: dict[str, str] | None = None,
    ) -> None:
        """`model` may be on the meta device."""
        self._model, self._checkpoint, self._has_blocks = model, checkpoint, has_blocks
        self._tensors, self._state = checkpoint.tensors(), model.state_dict()
        self._narrow = checkpoint_layouts.narrow_weights(self._tensors)
        self._conversions = conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        experts = list(find_experts(model))
        self._experts = tuple(f"{found.name}." for found in experts)
        self._layouts: dict[str, Layout] = {
            f"{found.name}.{name}": found.layout
            for found in experts
            if found.layout is not None
            for name in found.layout.weights
        }

    def match(self, *, stacks_floats: bool) -> Match:
        """With `stacks_floats`, experts in floats are wanted as stacks too. Else they are only checked."""
        held = {name for names in self._narrow.values() for name in names}
        match = Match({}, {})
        experts: dict[str, dict[str, _Target]] = collections.defaultdict(dict)
        for name in [*self._narrow, *(name for name in self._tensors if name not in held)]:
            if name.endswith(_SERVING_SCALES) and name not in self._state:
                continue
            target = self._target(name)
            if target.name in self._layouts:
                experts[target.name][name] = target
            elif name not in self._narrow:
                stored = match.others[name] = self._tensors[name]
                needed = None if target.operations else self._state.get(target.name)
                if (stacks_floats or self._narrow) and needed is not None and stored.shape != needed.shape:
                    raise ValueError(
                        f"{stored} must have shape {tuple(needed.shape)} for this config; got {stored.shape}"
                    )
            elif target.name in self._state:
                self._match_dense(name, target, match)
        for name, sources in experts.items():
            is_ours = stacks_floats or not self._narrow.keys().isdisjoint(sources)
            if is_ours or all(map(_is_plain_stacking, sources.values())):
                stack = self._match_experts(name, sources)
            if is_ours:
                match.stacks[name] = stack
            else:
                match.others.update({source: self._tensors[source] for source in sources})
        missing = [name for name in self._layouts if name not in experts]
        if missing and (stacks_floats or self._narrow):
            raise ValueError(f"{str(self._checkpoint.path)!r} has no tensors for {missing[0]!r}")
        return match._replace(conversions=tuple(each for each in self._conversions if each.was_used()))

    def _target(self, name: str) -> _Target:
        prefix = self._model.base_model_prefix
        renamed, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._state)
        if renamed not in self._state and name in self._state:
            return _Target(name)
        if pattern is not None:
            converter = next(each for each in self._converters if pattern in each.source_patterns)
            patterns, operations = converter.source_patterns, tuple(converter.operations)
            is_one_expert = any(type(each).__name__ == "MergeModulelist" for each in operations)
            return _Target(renamed, patterns.index(pattern), len(patterns), operations, is_one_expert)
        # Quantizers take apart the stacks of some families, such as Llama 4's.
        if (found := _ONE_EXPERT.fullmatch(renamed)) and found["projection"] in _UNSTACKED:
            stack, part = _UNSTACKED[found["projection"]]
            if (whole := f"{found['module']}.{stack}") in self._layouts:
                module = self._model.get_submodule(found["module"])
                if getattr(module, "is_concatenated", True):
                    return _Target(whole, part, 2 if stack == "gate_up_proj" else 1, (), True)
        return _Target(renamed)

    def _weight(self, name: str, *, is_transposed: bool = False) -> StoredWeight:
        if name in self._narrow:
            return checkpoint_layouts.narrow_weight(
                self._checkpoint, name, is_transposed=is_transposed, has_blocks=self._has_blocks
            )
        return checkpoint_layouts.float_weight(self._tensors[name], is_transposed=is_transposed)

    def _match_dense(self, name: str, target: _Target, match: Match) -> None:
        if name in self._tensors and not self._state[target.name].is_floating_point():
            match.others[name] = self._tensors[name]  # a table of small integers
            return
        weight, module = self._weight(name), self._model.get_submodule(target.name.rpartition(".")[0])
        if target.name.startswith(self._experts):  # Decoding them would take all the memory that was saved.
            raise ValueError(
                f"{weight.data} belongs to {type(module).__name__}, which narrowgauge cannot run"
            )
        if type(module) is nn.Linear and not target.operations and not self._is_read_elsewhere(target.name):
            _check_shape(weight, tuple(module.weight.shape))
            match.stacks[target.name] = Stack(weight.shape, [[weight]])
        else:
            match.others[name] = weight

    def _is_read_elsewhere(self, name: str) -> bool:
        """Tied layers, TRL's chunked loss and Mamba's kernels take a weight without calling its layer."""
        model, path = self._model, name.rpartition(".")[0]
        tied, (parent, _, layer) = model.all_tied_weights_keys, path.rpartition(".")
        is_in_mamba = "Mamba" in type(model.get_submodule(parent)).__name__
        return (
            name in (*tied, *tied.values())
            or model.get_submodule(path) is model.get_output_embeddings()
            or (is_in_mamba and layer in ("out_proj", "x_proj", "dt_proj"))
        )

    def _match_experts(self, name: str, sources: dict[str, _Target]) -> Stack:
        is_transposed, held = self._layouts[name].is_transposed, tuple(self._state[name].shape)
        experts, outputs, inputs = (held[0], held[2], held[1]) if is_transposed else held
        first_name, first = next(iter(sources.items()))
        places: dict[tuple[int, int], StoredWeight] = {}
        for source, target in sources.items():
            if not _is_plain_stacking(target):
                raise ValueError(
                    f"transformers rearranges {source!r} by {_names(target)}, which load cannot do tensor by "
                    "tensor. For a bfloat16 checkpoint, leave frozen= out and call enable(model, frozen=...)"
                    ", and split_experts in place of expert_parallel=."
                )
            shape = (outputs // target.parts, inputs)
            if target.is_one_expert:
                matrices = {_expert_in(source): _check_shape(self._weight(source), shape)}
            else:
                # transformers transposes such a stack unless its shape fits as it is.
                stored = self._tensors.get(source)
                swaps = "Transpose" in _names(target) and stored is not None and stored.shape != held
                whole = _check_shape(
                    self._weight(source, is_transposed=is_transposed != swaps), (experts, *shape)
                )
                matrices = {expert: whole.select(expert) for expert in range(experts)}
            for expert, matrix in matrices.items():
                if expert >= experts:
                    raise ValueError(f"{matrix.data} is one too many: the config has {experts} experts")
                if (other := places.setdefault((expert, target.part), matrix)) is not matrix:
                    raise ValueError(f"{matrix.data} and {other.data} both hold expert {expert} of {name!r}")
        for expert in range(experts):
            for part in range(first.parts):
                if (expert, part) not in places:
                    like = next((each for each, target in sources.items() if target.part == part), None)
                    wanted = repr(_with_expert(like, expert)) if like else f"to go with {first_name!r}"
                    raise ValueError(
                        f"{str(self._checkpoint.path)!r} has no tensor {wanted}: expert {expert} of "
                        f"{printable(name)} is missing"
                    )
                if (matrix := places[expert, part]).format != places[0, 0].format:
                    raise ValueError(
                        f"a layer's experts must have one format; {matrix.data} is "
                        f"{matrix.format or 'floats'}, and "
                        f"{places[0, 0].data.name!r} is {places[0, 0].format or 'floats'}"
                    )
        rows = [[places[expert, part] for part in range(first.parts)] for expert in range(experts)]
        return Stack((experts, outputs, inputs), rows, is_transposed)


def _names(target: _Target) -> list[str]:
    return [type(operation).__name__ for operation in target.operations]


def _is_plain_stacking(target: _Target) -> bool:
    known: dict[str, dict[str, Any]] = {
        "MergeModulelist": {"dim": 0},
        "Concatenate": {"dim": 1},
        "Transpose": {"dim0": 1, "dim1": 2, "check_dims": True},
    }
    return all(
        name in known and known[name].items() <= vars(operation).items()
        for name, operation in zip(_names(target), target.operations, strict=True)
    )


def _expert_in(name: str) -> int:
    if (found := _ONE_EXPERT.fullmatch(name)) is None:
        raise ValueError(f"an expert's tensor must be named as in 'experts.0.up_proj.weight'; got {name!r}")
    return int(found["expert"])


def _with_expert(name: str, expert: int) -> str:
    return _ONE_EXPERT.sub(rf"\g<module>.{expert}.\g<projection>.weight", name)


def _check_shape(weight: StoredWeight, needed: tuple[int, ...]) -> StoredWeight:
    if weight.shape != needed:
        raise ValueError(
            f"{weight.data} must hold {needed} elements, as outputs by inputs, for this config; "
            f"got {weight.shape}"
        )
    return weight
