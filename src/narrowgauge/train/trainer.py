"""A model and its optimizer: one step, a validation pass, and their state as named tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from narrowgauge.train.model import balancing_loss, build_model, cross_entropy, predict
from narrowgauge.train.optimizer import build_optimizer, learning_rate
from narrowgauge.train.settings import Settings


class Trainer:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings = settings
        self._device = device
        self._model = build_model(settings, device)
        self._predict: Callable[..., Any] = predict
        if settings.compile:
            # transformers installs hooks on the first call, which the compiler cannot follow.
            self.validate([torch.zeros((1, 2), dtype=torch.int64)])
            self._predict = torch.compile(predict, fullgraph=True)
        self._names: dict[Tensor, str] = {
            weight: name for name, weight in self._model.named_parameters() if weight.requires_grad
        }
        self._optimizer = build_optimizer(self._model, settings)

    def step(self, step: int, batch: Tensor) -> Tensor:
        """Update the weights. Returns (cross-entropy, gradient norm) on the device, without waiting."""
        config = self._settings.config
        losses, router_logits = self._forward(self._predict, batch)
        loss = losses.mean()
        (loss + config.balancing_weight * balancing_loss(router_logits, config.top_k)).backward()
        gradient_norm = torch.nn.utils.clip_grad_norm_(list(self._names), config.max_gradient_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._settings, step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack([loss.detach(), gradient_norm])

    @torch.no_grad()
    def validate(self, batches: Iterable[Tensor]) -> float:
        return torch.cat([self._forward(predict, batch)[0] for batch in batches]).mean().item()

    def state(self) -> dict[str, Tensor]:
        """Keyed by parameter name, so that it does not depend on how the optimizer groups them."""
        tensors = {f"model/{name}": weight for name, weight in self._model.state_dict().items()}
        for weight, state in self._optimizer.state.items():
            tensors |= {f"optimizer/{self._names[weight]}/{key}": value for key, value in state.items()}
        return tensors

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        weights = self._model.state_dict(keep_vars=True)
        for path, tensor in tensors:
            match path.split("/"):
                case ["model", name]:
                    weights[name].detach().copy_(tensor)
                case ["optimizer", name, key]:
                    # A fused optimizer keeps all of its state on the device, the step count included.
                    self._optimizer.state[weights[name]][key] = tensor.to(self._device, copy=True)

    def _forward(self, run: Callable[..., Any], batch: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            # A copy from pageable memory would wait for the previous step.
            batch = batch.pin_memory().to(self._device, non_blocking=True)
        with torch.autocast(self._device.type, dtype=torch.bfloat16, enabled=on_gpu):
            logits, router_logits = run(self._model, batch[:, :-1])
        return cross_entropy(logits, batch[:, 1:]), router_logits
