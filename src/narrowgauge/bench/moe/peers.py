"""Other libraries' fused experts, on transformers' interface so that they run in the same block."""

import importlib.util
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS


def _sonicmoe(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    tokens = torch.arange(ids.numel(), dtype=torch.int32, device=x.device) // ids.shape[1]
    gate_up, down = experts.gate_up_proj.permute(1, 2, 0), experts.down_proj.permute(1, 2, 0)
    return moe_general_routing_inputs(
        *(x, weights.flatten(), tokens, ids.flatten().int(), gate_up, None, down, None, down.shape[2]),
        stream_id=torch.cuda.current_stream().cuda_stream,
        activation_type=ActivationType.SWIGLU,
        concat_layout=True,
    )[0]


def _liger(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, experts.gate_up_proj, experts.down_proj, ids.int(), weights)


_PEERS = {"SonicMoE": ("sonicmoe", _sonicmoe), "Liger": ("liger_kernel", _liger)}


def installed() -> dict[str, str]:
    """Each one's name, and that of its implementation."""
    found = {}
    for name, (module, forward) in _PEERS.items():
        if importlib.util.find_spec(module) is not None:
            found[name] = f"narrowgauge_peer_{module}"
            ALL_EXPERTS_FUNCTIONS.register(found[name], forward)
    return found
