"""Run the routed experts of a torchtitan model through `moe.experts` or `moe.sorted_experts`.

Start torchtitan with `--override narrowgauge.integrations.torchtitan.fp8`, or another recipe's name.

The replacement keeps the stock children, so parameter names, initializers and sharding are torchtitan's own.
Each override is named for its recipe, and takes these keywords:

    exact: As in `grouped_mm`.
    dispatch: What moves tokens under expert parallelism: "torchtitan", the model's own dispatcher, or
        "narrow", which is `moe.experts(group=)`.
    capacity: With "narrow", the rows that a rank can receive, as in `moe.experts`.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator

import torchtitan

from narrowgauge.runtime.compat.versions import TESTED


@contextlib.contextmanager
def _naming_tested_releases() -> Iterator[None]:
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


with _naming_tested_releases():
    from torchtitan.config import override
    from torchtitan.models.common.moe import RoutedExperts

    # 0.4 moved the weights into two grouped linears, `w13` and `w2`.
    if "w13" in {field.name for field in dataclasses.fields(RoutedExperts.Config)}:
        from narrowgauge.integrations.torchtitan.v0_4 import FusedRoutedExperts as _Fused
    else:
        from narrowgauge.integrations.torchtitan.v0_3 import FusedRoutedExperts as _Fused

__all__ = ["auto", "bf16", "fp8", "mxfp4", "mxfp8", "nvfp4", "nvfp4a16"]


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in bf16")
def bf16(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "bf16", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in FP8")
def fp8(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "fp8", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in MXFP8")
def mxfp8(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "mxfp8", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts on MXFP4 weights")
def mxfp4(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "mxfp4", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in NVFP4")
def nvfp4(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "nvfp4", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts on NVFP4 weights")
def nvfp4a16(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "nvfp4a16", exact, dispatch, capacity)


@override(target=RoutedExperts.Config, description="narrowgauge's fused experts in bf16 or FP8, by shape")
def auto(
    config: RoutedExperts.Config,
    *,
    exact: bool = False,
    dispatch: str = "torchtitan",
    capacity: int | None = None,
) -> RoutedExperts.Config:
    return _Fused.replace(config, "auto", exact, dispatch, capacity)
