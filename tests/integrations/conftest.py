import contextlib
import functools

import pytest
import torch

from support.ranks import Processes


# A GPU has no room for idle ranks.
@pytest.fixture(scope="module" if torch.cuda.is_available() else "session")
def trainer_ranks():
    """A world of the size asked for. Trainer takes the default group, so each has its own processes."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    with contextlib.ExitStack() as pools:
        yield functools.cache(
            lambda size: pools.enter_context(Processes(size, backend)).world(size, "distributed")
        )
