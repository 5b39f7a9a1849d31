"""The logits of a few decoded tokens, from a sharded vocabulary.

`hidden_states`, (T, H), is the same on all W ranks. `weight_shard` is (V / W, H) and `bias_shard` is
(V / W,). All are bfloat16. Every rank returns all ranks' `hidden_states @ weight_shard.T + bias_shard`,
joined into (T, V).
"""

from torch import Tensor

from narrowgauge.suite.contract import Draw
from narrowgauge.suite.problems._link import Link


def reference(hidden_states: Tensor, weight_shard: Tensor, bias_shard: Tensor) -> Tensor:
    return Link().join(hidden_states @ weight_shard.T + bias_shard, 1)


def inputs(draw: Draw) -> tuple[Tensor, ...]:
    tokens, hidden, shard = draw.pick(tiny=(3, 72, 101), realistic=(8, 4096, 128256 // draw.ranks))
    return (
        draw.normal(tokens, hidden, shared=True),
        draw.normal(shard, hidden, scale=hidden**-0.5),
        draw.normal(shard),
    )
