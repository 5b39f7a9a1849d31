"""Every call as a user's third: its results come from a launch plan, if possible one made for other sizes."""

import contextlib
import os
from unittest import mock

import torch

from narrowgauge.runtime import plans
from narrowgauge.runtime.context import watching_launches
from narrowgauge.runtime.plans import cache


def planning_on(device):
    """The interpreter's launches can be planned too."""
    return mock.patch.object(cache, "DEVICE_TYPE", device.type)


@contextlib.contextmanager
def never_replaying():
    plans.forget()
    with mock.patch.dict(os.environ, NARROWGAUGE_REPLAY="0"):
        yield


@contextlib.contextmanager
def always_replaying(device):
    """Yields the launches that were replayed."""
    replayed = []

    def search(self, arguments, tried):
        if cache.find_device(arguments) is None or is_rehearsing:
            return self.function(*arguments)
        if device.type == "cuda":
            # Only kernels that have been compiled go straight to the driver.
            is_rehearsing.append(True)
            try:
                self.function(*_map(_copy, arguments))
            finally:
                is_rehearsing.clear()
        for make_example in (_with_more_rows, tuple):
            plan = cache.make_plan(self.function, cache.Trace(make_example(arguments), device))
            if not plan.refusal and (result := plan.replay(arguments)) is not cache.MISS:
                return result
        return self.function(*arguments)

    is_rehearsing = []
    plans.forget()
    with (
        planning_on(device),
        mock.patch.object(cache.Cache, "search", search),
        watching_launches(lambda launched: launched.is_replayed and replayed.append(launched)),
    ):
        yield replayed


def _map(function, arguments):
    """A tensor that is passed twice stays one tensor."""
    done = {}

    def once(x):
        if id(x) not in done:
            done[id(x)] = function(x).requires_grad_(x.requires_grad)
        return done[id(x)]

    def walk(value):
        if isinstance(value, tuple | list) and type(value) is not torch.Size:
            return getattr(value, "_make", type(value))(map(walk, value))
        return once(value) if torch.is_tensor(value) else value

    return walk(arguments)


def _copy(x):
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _with_more_rows(arguments):
    first = next(x for x in cache.leaves(arguments) if torch.is_tensor(x))
    rows = first.shape[0] if first.dim() else None

    def grow(x):
        if not x.dim() or x.shape[0] != rows or not x.is_contiguous():
            return x.detach()
        return x.new_empty((rows + 48, *x.shape[1:]))

    return _map(grow, arguments)
