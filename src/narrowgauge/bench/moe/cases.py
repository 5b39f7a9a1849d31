"""The shapes, a transformers block with its inputs, and the float64 results that contenders are held to."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from narrowgauge.core.errors import UserError

# In the skewed case, this share of the slots goes to a quarter of the experts.
_SKEW = 0.9


class Shape(NamedTuple):
    H: int
    I: int  # noqa: E741
    E: int
    k: int
    T: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        if text in SHAPES:
            return SHAPES[text]
        try:
            shape = cls(*map(int, text.split(",")))
        except (TypeError, ValueError):
            raise UserError(f"a shape is fine, wide or five whole numbers, H,I,E,k,T; got {text!r}") from None
        if min(shape) < 1 or max(shape) > 2**24 or shape.k > shape.E or (shape.H | shape.I) % 8:
            raise UserError(
                f"sizes must be from 1 to 2^24, k at most E, and H and I multiples of 8; got {text!r}"
            )
        return shape

    @property
    def name(self) -> str:
        return next((name for name, shape in SHAPES.items() if shape == self), ",".join(map(str, self)))


SHAPES = {"fine": Shape(2048, 768, 128, 8, 16384), "wide": Shape(7168, 2048, 32, 8, 8192)}


class Case(NamedTuple):
    block: Any
    x: Tensor  # (1, T, H)
    grad: Tensor

    @classmethod
    def draw(cls, shape: Shape, device: torch.device) -> "Case":
        config = Qwen3MoeConfig(
            hidden_size=shape.H,
            moe_intermediate_size=shape.I,
            num_experts=shape.E,
            num_experts_per_tok=shape.k,
            norm_topk_prob=True,
        )
        with torch.device("meta"):
            block = Qwen3MoeSparseMoeBlock(config).bfloat16()
        block.to_empty(device=device)
        generator = torch.Generator(device).manual_seed(0)
        for weight in block.parameters():
            weight.detach().normal_(std=weight.shape[-1] ** -0.5, generator=generator)
        x, grad = torch.randn(
            (2, 1, shape.T, shape.H), generator=generator, dtype=torch.bfloat16, device=device
        )
        return cls(block, x.clone().requires_grad_(), grad.clone())

    @torch.no_grad()
    def skewed(self) -> tuple["Case", float]:
        """Tokens that lean towards the first quarter of the experts, and the share that those then get."""
        router = self.block.gate.weight.float()
        favoured = torch.arange(len(router), device=router.device) < max(len(router) // 4, 1)
        direction = torch.linalg.pinv(router.cpu()).to(router.device) @ favoured.float()
        least, most = 0.0, 16.0
        for _ in range(16):
            lean = (least + most) / 2
            x = (self.x + lean * direction).bfloat16()
            share = favoured[self.block.gate(x)[2]].float().mean().item()
            least, most = (lean, most) if share < _SKEW else (least, lean)
        return self._replace(x=x.requires_grad_()), share

    def leaves(self) -> dict[str, Tensor]:
        experts = self.block.experts
        return {
            "x": self.x,
            "router": self.block.gate.weight,
            "gate_up": experts.gate_up_proj,
            "down": experts.down_proj,
        }

    def exact(self) -> dict[str, Tensor]:
        """The output and gradients from a float64 loop over the experts that the bf16 router chose."""
        logits, _, ids = self.block.gate(self.x.detach())
        leaves = self.leaves()
        x, grad = self.x.detach()[0].double(), self.grad[0].double()
        logits = logits.detach().double().requires_grad_()
        weights = logits.gather(1, ids).softmax(1)
        out, dx, dweights = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)
        # Float32 is enough to hold the results, and halves their memory.
        results = {name: torch.empty_like(leaves[name], dtype=torch.float32) for name in ("gate_up", "down")}
        for expert in range(logits.shape[1]):
            token, slot = (ids == expert).nonzero(as_tuple=True)
            inputs = (x[token], weights[token, slot], leaves["gate_up"][expert], leaves["down"][expert])
            rows, weight, gate_up, down = (t.detach().double().requires_grad_() for t in inputs)
            gate, up = (rows @ gate_up.T).chunk(2, dim=1)
            result = functional.silu(gate) * up @ down.T * weight[:, None]
            drows, dweights[token, slot], results["gate_up"][expert], results["down"][expert] = (
                torch.autograd.grad(result, (rows, weight, gate_up, down), grad[token])
            )
            out[token] += result.detach()
            dx[token] += drows
        (dlogits,) = torch.autograd.grad(weights, logits, dweights)
        dx += dlogits @ leaves["router"].detach().double()
        return {"out": out[None], "x": dx[None], "router": dlogits.T @ x, **results}
