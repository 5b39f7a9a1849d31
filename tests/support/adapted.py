"""Expert layers as they are fine-tuned: adapters, on frozen or ordinary weights, with float64 answers."""

from typing import NamedTuple

import torch

import narrowgauge as ng
from support.families import FAMILIES, Experts
from support.problems import gaussian

STORED = ("fp8_128x128", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4")
SCALE = 0.75


class Adapted(NamedTuple):
    layer: Experts
    factors: tuple  # A and B of gate_up, then of down

    @classmethod
    def draw(cls, name, tokens, hidden, width, experts, slots, device, *, rank=5, dtype=torch.float32):
        """Each adapter's effect is about as large as its weight's. B is rank-major, as PEFT stores it."""
        layer, factors = Experts.draw(name, tokens, hidden, width, experts, slots, device), []
        for seed, (_, outputs, inputs) in enumerate((layer.gate_up.shape, layer.down.shape)):
            a = gaussian(experts, rank, inputs, device=device, dtype=dtype, seed=20 + seed) / inputs**0.5
            b = gaussian(outputs, rank, experts, device=device, dtype=dtype, seed=30 + seed) / rank**0.5
            factors += [a, b.permute(2, 0, 1)]
        return cls(layer, tuple(factors))

    def split(self, tokens):
        shares = zip(*(factor.chunk(len(tokens)) for factor in self.factors), strict=True)
        return [
            Adapted(layer, tuple(t.clone() for t in own))
            for layer, own in zip(self.layer.split(tokens), shares, strict=True)
        ]

    def frozen(self, name, format):
        """A transposed family's blocks run along its stored rows, which are the outputs."""
        dim = -2 if FAMILIES[name].is_transposed and format == "fp8_1x128" else -1
        return [ng.quantize(w, format, dim=dim) for w in (self.layer.gate_up, self.layer.down)]

    def run(self, name, format=None, experts=ng.moe.experts, *, adapters=True, **options):
        """The output, the gradients that `Experts.run` gives but for frozen weights', then the factors'."""
        weights = None if format is None else self.frozen(name, format)

        def call(x, ids, routing, gate_up, down, factors, **others):
            lora = {"gate_up": factors[:2], "down": factors[2:]} if adapters else None
            return experts(
                x, ids, routing, *weights or (gate_up, down), lora=lora, lora_scale=SCALE, **others
            )

        return self._differentiate(name, call, format is None, adapters, options)

    def exact(self, name, format=None, *, adapters=True):
        layer = self.layer
        if format is not None:
            gate_up, down = (q.dequantize() for q in self.frozen(name, format))
            layer = layer._replace(gate_up=gate_up, down=down)

        def call(x, ids, routing, gate_up, down, factors, **others):
            if adapters:
                gate_up = gate_up + SCALE * factors[1] @ factors[0]
                down = down + SCALE * factors[3] @ factors[2]
            return FAMILIES[name].loop(x, ids, routing, gate_up, down, **others)

        wide = Adapted(layer.double(), tuple(factor.double() for factor in self.factors))
        return wide._differentiate(name, call, format is None, adapters, {})

    def _differentiate(self, name, call, trains_weights, adapters, options):
        factors = [factor.detach().requires_grad_() for factor in self.factors]
        return self.layer.run(
            name, call, trains_weights=trains_weights, others=factors * adapters, factors=factors, **options
        )
