import contextlib
from unittest import mock

from narrowgauge.moe import api, unfused


@contextlib.contextmanager
def watching_paths():
    """Gathers "fused" or "unfused" for each eager call of `moe.experts`."""
    paths = []

    def watch(owner, name, path):
        run = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given: paths.append(path) or run(*given))

    with watch(api, "expert_mlp", "fused"), watch(unfused, "run", "unfused"):
        yield paths
