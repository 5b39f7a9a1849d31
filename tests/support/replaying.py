"""Every call as a user's third: its results come from replayed launches, into memory that starts as NaN."""

import contextlib
from unittest import mock

import torch

from narrowgauge.core import replay, tape
from narrowgauge.runtime import launch


@contextlib.contextmanager
def always_replaying(device):
    """Yields the tapes that were played. On a GPU, every other one is played as a graph."""
    played = []

    def record_and_play(function, arguments):
        if replay.this_thread.recorder is not None:
            return function(*arguments), None
        replay._describe(arguments, [], tensors := [])
        _, recorded = tape.record(function, arguments, tensors)
        if recorded is None:
            return function(*arguments), None
        played.append(recorded)
        as_graph = device.type == "cuda" and len(played) % 2
        with mock.patch.object(tape, "_VISITS_FOR_A_GRAPH", 1 if as_graph else 2):
            return recorded.play(tensors), None

    def dirty(shape, strides, dtype):
        buffer = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        # All ones are a NaN in every format.
        buffer.untyped_storage().fill_(255)
        return buffer

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(replay, "_run", record_and_play))
        stack.enter_context(mock.patch.object(replay, "can_launch_on", return_value=True))
        stack.enter_context(mock.patch.object(tape, "allocate", dirty))
        if device.type == "cpu":
            stack.enter_context(_in_the_interpreter())
        yield played


@contextlib.contextmanager
def _in_the_interpreter():
    """A launch stands in for its compiled kernel. It is slow, so it runs only when it is played."""
    run = launch._run

    def record(call, gpu):
        if (recorder := replay.this_thread.recorder) is None:
            return run(call, gpu)
        recorder.add_launch(call, call.programs, call.arguments)

    def pointer(like, address):
        if not torch.is_tensor(like) or not like.numel():
            return like
        storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.itemsize)
        return like.new_empty(0).set_(storage)

    def play(call, programs, stream, arguments):
        run(call._replace(arguments=tuple(map(pointer, call.arguments, arguments))), None)

    with (
        mock.patch.object(launch, "_run", record),
        mock.patch.object(launch, "run_compiled", play),
        mock.patch.object(launch, "current_stream", return_value=0),
    ):
        yield
