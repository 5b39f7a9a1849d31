"""A Triton cache in which processes that need the same kernel wait for one of them to compile it."""

import os
import time
from pathlib import Path

from triton.runtime.cache import FileCacheManager

_CLAIM_SECONDS = 15


class Cache(FileCacheManager):
    """Triton makes one for each kernel, asks it for the group of files, and compiles if there is none."""

    def get_group(self, filename):
        if (group := super().get_group(filename)) is not None:
            return group
        try:
            Path(self.cache_dir, "claimed").touch(exist_ok=False)
        except FileExistsError:
            # The claimant may have failed or been killed, so its claim runs out.
            deadline = Path(self.cache_dir, "claimed").stat().st_mtime + _CLAIM_SECONDS
            while (group := super().get_group(filename)) is None and time.time() < deadline:
                time.sleep(0.05)
        return group


def use_in_all_processes():
    os.environ["TRITON_CACHE_MANAGER"] = f"{__name__}:Cache"
    folders = (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
