"""The order of a chunked layer's exchanges. Each phase of the side stream lies beside one chunk's GEMMs.

With three chunks, forward and backward alike:

    current   | weights' casts | GEMMs 0    | GEMMs 1               | GEMMs 2   | gate_up's wgrad |
    side      | dispatch 0     | dispatch 1 | combine 0, dispatch 2 | combine 1 | combine 2       |

No step depends on a size or on timing, so all ranks make the same exchanges in the same order.
"""

from collections import deque
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import cast

from torch import Tensor

from narrowgauge.comm.members import find_member
from narrowgauge.core.backend import implementation
from narrowgauge.core.operand import Operand
from narrowgauge.moe.parallel.chunks import own_rows, own_run, token_slices
from narrowgauge.moe.parallel.dispatcher import GroupDispatcher, TokenDispatcher
from narrowgauge.quant.recipe import Recipe
from narrowgauge.runtime.op import SHAPES_ONLY
from narrowgauge.runtime.plans import refuse

# A chunk's dispatcher, and a call of one of its methods.
_Exchange = tuple[GroupDispatcher, Callable[[TokenDispatcher], None]]


class Pipeline:
    """Exchanges are queued, and start with the next phase. Tokens and rows are those of all chunks."""

    def __init__(self, dispatcher: GroupDispatcher, tokens: Tensor, chunks: int, group: str) -> None:
        self._dispatchers, self._tokens = dispatcher.split(chunks), token_slices(tokens.shape[0], chunks)
        self._side = find_member(group).side_stream(tokens.device)
        self._queued: list[_Exchange] = []
        self._dispatches: deque[_Exchange] = deque()

    def dispatch_weights(self, weights: Tensor, out: Tensor) -> None:
        for index, tokens in enumerate(self._tokens):
            rows = own_run(out, index, len(self._tokens))
            self._queued.append(self._exchange(index, "dispatch_weights", weights[tokens], rows))

    def start(self, x: Tensor, out: Operand, recipe: Recipe) -> None:
        """Send the first chunk. No GEMM can run until it is there."""
        for index, tokens in enumerate(self._tokens):
            rows = own_rows(out, index, len(self._tokens))
            self._dispatches.append(
                self._exchange(index, "dispatch_fp8", x[tokens], rows, recipe.rule)
                if rows.is_blockwise
                else self._exchange(index, "dispatch", x[tokens], rows.data, recipe.wire)
            )
        self.advance(beside_gemms=False)

    def advance(self, *, beside_gemms: bool = True) -> None:
        """Wait for what is on its way. Then start what is queued, and send the next chunk."""
        exchanges, self._queued = self._queued, []
        if self._dispatches:
            exchanges.append(self._dispatches.popleft())

        def work() -> None:
            for dispatcher, call in exchanges:
                call(dispatcher.beside_gemms() if beside_gemms else dispatcher)

        self._side.start(work)

    def combine(self, index: int, terms: Sequence[Tensor], out: Tensor) -> None:
        """The terms are one chunk's."""
        self._queued.append(self._exchange(index, "combine", terms, None, out[self._tokens[index]]))

    def combine_weights(self, row_values: Tensor, out: Tensor) -> None:
        for index, tokens in enumerate(self._tokens):
            rows = own_run(row_values, index, len(self._tokens))
            self._queued.append(self._exchange(index, "combine_weights", rows, out[tokens]))

    def finish(self) -> None:
        if self._queued:
            self.advance(beside_gemms=False)
        self._side.join()

    def _exchange(self, index: int, method: str, *arguments: object) -> _Exchange:
        return self._dispatchers[index], methodcaller(method, *arguments)


def open_pipeline(
    dispatcher: TokenDispatcher, tokens: Tensor, chunks: int, group: str, backend: str
) -> Pipeline:
    """`tokens` is anything with a row for each."""
    if backend == SHAPES_ONLY:
        return implementation(__name__, backend)
    refuse("its chunks travel on a second stream")
    return Pipeline(cast(GroupDispatcher, dispatcher), tokens, chunks, group)
