from unittest import mock

import torch
import torch.distributed as dist

from narrowgauge import suite


def launch_all(group):
    with mock.patch.object(dist, "get_world_size", return_value=1):
        for problem in map(suite.problem, (63, 78)):
            problem.solution(*problem.inputs(suite.Draw(0, 1, "tiny", torch.device("cpu"), 0)))
