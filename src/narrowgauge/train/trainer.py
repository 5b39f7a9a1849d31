"""A model and its optimizer: one step, a validation pass, and their state as named tensors."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from narrowgauge.optim import clip_grad_norm_
from narrowgauge.train.model import balancing_loss, build_model, cross_entropy, predict
from narrowgauge.train.optimizer import build_optimizer, learning_rate
from narrowgauge.train.settings import Settings
from narrowgauge.train.weights import own_part


class Trainer:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings = settings
        self._device = device
        self._model = build_model(settings, device, self._shard)
        self._predict = self._prepare()
        self._weights: dict[str, Tensor] = dict(self._model.named_parameters())
        self._names = {weight: name for name, weight in self._weights.items() if weight.requires_grad}
        self._optimizer = build_optimizer(self._model, settings)

    def step(self, step: int, batch: Tensor) -> Tensor:
        """Update the weights. Returns (cross-entropy, gradient norm) on the device, without waiting."""
        results = self._differentiate(batch)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._settings, step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return results

    @torch.no_grad()
    def validate(self, batches: Iterable[Tensor]) -> float:
        eager = functools.partial(predict, self._model)
        return torch.cat([self._forward(eager, batch)[0] for batch in batches]).mean().item()

    def check(self) -> None:
        """Raise any fault that has so far shown only as NaN. One rank has none."""

    def state(self) -> dict[str, Tensor]:
        """Keyed by parameter name, so that it does not depend on how the optimizer groups them."""
        tensors = {f"model/{name}": weight.detach() for name, weight in self._weights.items()}
        for weight, state in self._optimizer.state.items():
            tensors |= {f"optimizer/{self._names[weight]}/{key}": value for key, value in state.items()}
        return tensors

    def place_for(self, path: str, shape: torch.Size) -> Tensor:
        """The tensor that loading must fill, for one of `state`'s keys. The optimizer's are made here."""
        kind, name, *key = path.split("/")
        weight = self._weights[name]
        if kind == "model":
            return weight.detach()
        # A fused optimizer keeps all of its state on the device, the step count included.
        place = torch.zeros_like(weight) if shape else torch.zeros((), device=self._device)
        self._optimizer.state[weight][key[0]] = place
        return place

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """From whole tensors, of which a sharded trainer keeps its own part."""
        for path, tensor in tensors:
            place, index = own_part(self.place_for(path, tensor.shape))
            place.copy_(tensor[index])

    def _shard(self, model: Any) -> None:
        """Decide which part of the model is this rank's. One rank keeps it all."""

    def _prepare(self) -> Callable[..., Any]:
        """Ready the model for training, and return the function from inputs to `predict`'s results."""
        if not self._settings.compile:
            return functools.partial(predict, self._model)
        # transformers installs hooks on the first call, which the compiler cannot follow.
        self.validate([torch.zeros((1, 2), dtype=torch.int64)])
        return functools.partial(torch.compile(predict, fullgraph=True), self._model)

    def _differentiate(self, batch: Tensor) -> Tensor:
        """Leave clipped gradients on the weights, and return what `step` does."""
        config = self._settings.config
        losses, router_logits = self._forward(self._predict, batch)
        loss = losses.mean()
        (loss + config.balancing_weight * balancing_loss(router_logits, config.top_k)).backward()
        gradient_norm = clip_grad_norm_(self._names, config.max_gradient_norm)
        return torch.stack([loss.detach(), gradient_norm])

    def _forward(self, run: Callable[..., Any], batch: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            # A copy from pageable memory would wait for the previous step.
            batch = batch.pin_memory().to(self._device, non_blocking=True)
        with torch.autocast(self._device.type, dtype=torch.bfloat16, enabled=on_gpu):
            logits, router_logits = run(batch[:, :-1])
        return cross_entropy(logits, batch[:, 1:]), router_logits
