"""Launches the kernels of the expert problems' solutions, for the tests that compile them."""

import torch

from narrowgauge.suite.solutions._block_decoding import decode_in_one_pass
from narrowgauge.suite.solutions._expert_loads import sum_loads
from narrowgauge.suite.solutions._expert_slots import assign_slots


def launch_all(group):
    decode_in_one_pass(torch.empty(64, 7168, dtype=torch.float8_e4m3fn), torch.empty(64, 56), 128)
    logits = torch.empty(1024, 128, dtype=torch.bfloat16)
    sum_loads(logits, 8, torch.ones(4, 128, dtype=torch.int64))
    assign_slots(logits[:, : group.size()], 2, 224)
