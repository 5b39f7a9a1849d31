"""What a user of an untested torchtitan is told."""

import contextlib
import warnings
from collections.abc import Iterator

import torchtitan

from narrowgauge.runtime.compat.versions import TESTED


@contextlib.contextmanager
def naming_tested_releases() -> Iterator[None]:
    """Around the imports from torchtitan, whose modules move from one release to the next."""
    version, tested = torchtitan.__version__, TESTED["torchtitan"]
    if version in tested:
        yield
        return
    untested = f"narrowgauge is tested with torchtitan {tested}, and this is {version}"
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{untested}, which it cannot work with: {error}. Install a tested release."
        ) from error
    warnings.warn(f"{untested}. Compare a few steps with and without the override.", stacklevel=3)
