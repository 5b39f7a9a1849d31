"""The order of a chunked layer's exchanges. Each phase of the side stream lies beside one chunk's GEMMs.

With three chunks, forward and backward alike:

    current   | weights' casts | GEMMs 0    | GEMMs 1               | GEMMs 2   | gate_up's wgrad |
    side      | dispatch 0     | dispatch 1 | combine 0, dispatch 2 | combine 1 | combine 2       |

Over torch.distributed, only the collective is on the side stream. A persistent GEMM holds every SM that it
gets, so a collective that first waited for its messages to be packed would wait for the GEMM too.

No step depends on a size or on timing, so all ranks make the same exchanges in the same order.
"""

from collections import deque
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import NamedTuple, cast

from torch import Tensor

from narrowgauge.comm.members import find_member
from narrowgauge.core.backend import implementation
from narrowgauge.core.operand import Operand
from narrowgauge.moe.parallel.chunks import own_rows, own_run, token_slices
from narrowgauge.moe.parallel.dispatcher import GroupDispatcher, TokenDispatcher
from narrowgauge.quant.recipe import Recipe
from narrowgauge.runtime.op import SHAPES_ONLY
from narrowgauge.runtime.plans import opaque


class _Call(NamedTuple):
    dispatcher: GroupDispatcher  # one chunk's
    method: Callable[[TokenDispatcher], None]


class Pipeline:
    """Exchanges are queued, and start with the next phase. Tokens and rows are those of all chunks."""

    def __init__(self, dispatcher: GroupDispatcher, tokens: Tensor, chunks: int, group: str) -> None:
        self._dispatchers, self._tokens = dispatcher.split(chunks), token_slices(tokens.shape[0], chunks)
        self._side = find_member(group).side_stream(tokens.device)
        self._queued: list[_Call] = []
        self._dispatches: deque[_Call] = deque()
        self._unpacks: deque[Callable[[], None]] = deque()  # of what is on its way

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        for index, tokens in enumerate(self._tokens):
            rows = own_run(out, index, len(self._tokens))
            self._queued.append(self._call(index, "dispatch_weights", weights[tokens], rows))

    def start(self, x: Tensor, out: Operand, recipe: Recipe) -> None:
        """Send the first chunk. No GEMM can run until it is there."""
        for index, tokens in enumerate(self._tokens):
            rows = own_rows(out, index, len(self._tokens))
            self._dispatches.append(
                self._call(index, "dispatch_fp8", x[tokens], rows, recipe.rule)
                if rows.is_blockwise
                else self._call(index, "dispatch", x[tokens], rows.data, recipe.wire)
            )
        self.advance(beside_gemms=False)

    def advance(self, *, beside_gemms: bool = True) -> None:
        """Wait for what is on its way. Then start what is queued, and send the next chunk."""
        calls, self._queued = self._queued, []
        if self._dispatches:
            calls.append(self._dispatches.popleft())
        exchanges = [call.dispatcher.pack(call.method, beside_gemms=beside_gemms) for call in calls]
        self._side.start(lambda: [each.send() for each in exchanges])
        self._unpack()
        self._unpacks.extend(each.unpack for each in exchanges)

    def combine(self, index: int, terms: Sequence[Tensor], out: Tensor) -> None:
        """The terms are one chunk's."""
        self._queued.append(self._call(index, "combine", terms, None, out[self._tokens[index]]))

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        for index, tokens in enumerate(self._tokens):
            rows = own_run(row_values, index, len(self._tokens))
            self._queued.append(self._call(index, "combine_weights", rows, out[tokens]))

    def finish(self) -> None:
        if self._queued:
            self.advance(beside_gemms=False)
        self._side.join()
        self._unpack()

    def _unpack(self) -> None:
        while self._unpacks:
            self._unpacks.popleft()()

    def _call(self, index: int, method: str, *arguments: object) -> _Call:
        return _Call(self._dispatchers[index], methodcaller(method, *arguments))


def open_pipeline(
    dispatcher: TokenDispatcher, tokens: Tensor, chunks: int, group: str, backend: str
) -> Pipeline:
    """`tokens` is anything with a row for each."""
    if backend == SHAPES_ONLY:
        return implementation(__name__, backend)
    return opaque(Pipeline, cast(GroupDispatcher, dispatcher), tokens, chunks, group)
