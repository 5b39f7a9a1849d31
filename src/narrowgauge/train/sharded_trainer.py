"""The trainer of one rank among several. Together they take the step that one trainer would."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from narrowgauge import comm
from narrowgauge.optim import clip_grad_norm_
from narrowgauge.train.model import Predictor, balancing_loss_part
from narrowgauge.train.parallelism import Parallelism
from narrowgauge.train.settings import Settings
from narrowgauge.train.sharding import shard_model
from narrowgauge.train.trainer import Trainer


class ShardedTrainer(Trainer):
    """Every rank is given the whole batch, and gets the whole batch's results."""

    def __init__(
        self, settings: Settings, device: torch.device, parallelism: Parallelism, *, gpu_is_shared: bool
    ) -> None:
        self._parallelism, self._ranks, self._gpu_is_shared = parallelism, parallelism.ranks, gpu_is_shared
        super().__init__(settings, device)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def validate(self, batches: Iterable[Tensor]) -> float:
        sums, tokens = [], 0
        for batch in batches:
            own = self._own_sequences(batch)
            # A rank with no share of the last batch must still take part in the collectives.
            losses, _ = self._forward(self._predict, own if len(own) else batch[:1])
            sums.append(losses.sum() * min(len(own), 1))
            tokens += batch[:, 1:].numel()
        # FSDP2 keeps the root's parameters gathered for a backward pass.
        self._root.reshard()
        return self._sum(torch.stack(sums).sum()).item() / tokens

    def check(self) -> None:
        for group in self._meshes.groups:
            comm.check(group)
        # One group's fault reaches the others as NaN, which they would take for divergence.
        self._ranks.wait_for_all()

    def _shard(self, model: Any) -> None:
        self._root: Any = Predictor(model)
        self._meshes = shard_model(
            self._root, self._settings, self._parallelism, self._device, gpu_is_shared=self._gpu_is_shared
        )

    def _prepare(self) -> Callable[..., Any]:
        if self._settings.compile:
            # The parts between FSDP2's hooks and transformers', neither of which the compiler can follow.
            for layer in self._root.model.model.layers:
                norms = (layer.input_layernorm, layer.post_attention_layernorm)
                for part in (*norms, layer.self_attn, layer.mlp.experts):
                    part.forward = torch.compile(part.forward, fullgraph=True)
        return self._root

    def _differentiate(self, batch: Tensor) -> Tensor:
        config, tokens = self._settings.config, batch[:, 1:].numel()
        losses, router_logits = self._forward(self._predict, self._own_sequences(batch))
        loss = losses.sum() / tokens
        balancing = balancing_loss_part(router_logits, config.top_k, tokens, self._sum)
        (loss + config.balancing_weight * balancing).backward()
        gradient_norm = clip_grad_norm_(self._names, config.max_gradient_norm)
        return torch.stack([self._sum(loss.detach()), gradient_norm])

    def _own_sequences(self, batch: Tensor) -> Tensor:
        return batch.tensor_split(self._ranks.size)[self._ranks.rank]

    def _sum(self, x: Tensor) -> Tensor:
        return comm.all_reduce(x, group=self._meshes.everyone.get_group())
