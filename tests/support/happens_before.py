"""CUDA's rules for streams, checked on a CPU, whose own streams do nothing.

Each stand-in stream has a vector clock. Every torch operation and kernel is recorded with the bytes that it
touches, and a race is reported whether or not any timing would have shown it:

- two accesses to the same bytes, one of them a write, of which neither happens before the other;
- memory freed while another stream than its own may use it, for the caching allocator would hand it out.
"""

import collections
import contextlib
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from narrowgauge.comm import distributed
from narrowgauge.comm.control import member_of
from narrowgauge.comm.hosts import Hosts
from narrowgauge.gemm import grouped_linear
from narrowgauge.moe.parallel.distributed.dispatcher import DistributedDispatcher
from narrowgauge.moe.parallel.symmetric.dispatcher import SymmetricDispatcher
from narrowgauge.runtime import launch


class Stream:
    def __init__(self):
        self.clock = {self: 0}

    def wait_stream(self, other):
        self.clock |= {key: max(time, self.clock.get(key, 0)) for key, time in other.clock.items()}

    def tick(self, name):
        self.clock[self] += 1
        return Event(name, self, dict(self.clock))


class Event(NamedTuple):
    name: str
    stream: Stream
    clock: dict

    def precedes(self, clock):
        return self.clock[self.stream] <= clock.get(self.stream, 0)

    def is_beside(self, other):
        return not self.precedes(other.clock) and not other.precedes(self.clock)


class _Access(NamedTuple):
    event: Event
    start: int
    end: int
    writes: bool


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.main = self.current = Stream()
        self.races, self.exchanges, self.gemms = [], [], []
        self.on_the_side = set()  # the operations and kernels of the other stream
        self._accesses, self._finalizers = {}, []

    def gemms_beside(self):
        """For each exchange of rows, its name and the GEMMs that may run at the same time."""
        return [
            (exchange.name, [gemm.name for gemm in self.gemms if gemm.is_beside(exchange)])
            for exchange in self.exchanges
        ]

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "narrowgauge":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        result = op(*args, **kwargs)
        # `to` and `reshape` count as views even when they copy.
        if not op.is_view or not all(
            each.untyped_storage() is args[0].untyped_storage() for each in tree_leaves(result)
        ):
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
            written.append(result)
            # `new_empty` and the like read nothing.
            self.touch(str(op), [] if op.name().startswith("aten::new_") else given, written, result)
        return result

    def touch(self, name, read, written, result=()):
        event = self.current.tick(name)
        if self.current is not self.main and not name.startswith("aten.new_"):
            self.on_the_side.add(name)
        for tensors, writes in ((read, False), (written, True)):
            for x in tree_leaves(tensors):
                if isinstance(x, torch.Tensor) and x.numel():
                    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
                    start = x.storage_offset() * x.itemsize
                    # What no operation made was there before, and so belongs to the main stream.
                    is_new = any(x is each for each in tree_leaves(result))
                    self._watch(x.untyped_storage(), self.current if is_new else self.main)
                    self._add(
                        x.untyped_storage(), _Access(event, start, start + (last + 1) * x.itemsize, writes)
                    )

    def close(self):
        """The caller may now read anything, and the allocator reuse it."""
        for accesses in self._accesses.values():
            self._check_over(accesses, self.main, "the call returns")
        for finalizer in self._finalizers:
            finalizer.detach()

    def _watch(self, storage, owner):
        if (key := id(storage)) not in self._accesses:
            self._accesses[key] = []
            self._finalizers.append(weakref.finalize(storage, self._free, key, owner))

    def _add(self, storage, new):
        for old in self._accesses[id(storage)]:
            clashes = (old.writes or new.writes) and old.start < new.end and new.start < old.end
            if clashes and not old.event.precedes(new.event.clock):
                self.races.append(f"{new.event.name} races with {old.event.name}")
        self._accesses[id(storage)].append(new)

    def _free(self, key, owner):
        self._check_over(self._accesses.pop(key), owner, "memory is freed")

    def _check_over(self, accesses, stream, what):
        late = [each.event.name for each in accesses if not each.event.precedes(stream.clock)]
        self.races += [f"{what} while {name} may still use it" for name in late[:1]]


@contextlib.contextmanager
def recording_streams(group):
    recorder, run_kernel = Recorder(), launch._run

    def kernel(call, gpu):
        """Any of its tensors may be an output."""
        recorder.touch(call.kernel.fn.__name__, [], call.arguments)
        with _disable_current_modes():
            run_kernel(call, gpu)

    def collective(owner, name):
        """gloo's threads would inherit the mode."""
        original = getattr(owner, name)

        def run(*arguments, **options):
            recorder.touch(name, arguments[1:], arguments[0])
            with _disable_current_modes():
                return original(*arguments, **options)

        return mock.patch.object(owner, name, run)

    def noting(owner, method, events, name):
        original = getattr(owner, method)

        def noted(*arguments, **options):
            if (label := name(*arguments)) is not None:
                events.append(recorder.current.tick(label))
            return original(*arguments, **options)

        return mock.patch.object(owner, method, noted)

    def gemm_name(a, b, blocks, out, backend):
        return "wgrad" if out.dim() == 3 else "rows"

    # Symmetric memory sends the routing weights as rows of one column.
    names = {
        "dispatch": lambda _, tokens, *others: "dispatch" if tokens.shape[1] > 1 else None,
        "dispatch_fp8": lambda *_: "dispatch",
        "combine": lambda _, terms, *others: "combine" if terms[0].shape[1] > 1 else None,
    }
    # Over torch.distributed, an exchange is its collective, which comes later than its packing.
    packed_as, packed = {name: name.removesuffix("_fp8") for name in names}, collections.deque()
    packed_as |= dict.fromkeys(("dispatch_weights", "combine_weights"))

    def packing(method):
        return lambda *_: packed.append(packed_as[method])

    def sending(*_):
        return packed.popleft() if packed else None

    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(
                torch.cpu, Stream=Stream, stream=recorder.on, current_stream=lambda _=None: recorder.current
            ),
            mock.patch.dict(member_of(group)._side_streams, clear=True),
            mock.patch.object(launch, "_run", kernel),
            collective(torch.distributed, "all_to_all_single"),
            collective(distributed, "all_gather_single"),
            collective(Hosts, "exchange"),
            noting(grouped_linear, "gemm", recorder.gemms, gemm_name),
            *(
                noting(SymmetricDispatcher, method, recorder.exchanges, name)
                for method, name in names.items()
            ),
            *(noting(DistributedDispatcher, method, None, packing(method)) for method in packed_as),
            noting(distributed.Distributed, "swap_rows", recorder.exchanges, sending),
            recorder,
        ):
            stack.enter_context(patch)
        try:
            yield recorder
        finally:
            recorder.close()
