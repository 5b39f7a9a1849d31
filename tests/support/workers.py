"""Keeping tests on one xdist worker, so that they share the processes that it has started."""

import pytest
import torch


def sharing(name, *, part=None):
    """A mark. On a GPU each `part` goes to a worker of its own, since one would take too long over all."""
    is_apart = part is not None and torch.cuda.is_available()
    return pytest.mark.xdist_group(f"{name}, {part}" if is_apart else name)
