"""Sizes that only the data decide, such as an all-to-all's, on which a compiled graph cannot branch."""

from narrowgauge.runtime.compat.lookup import optional

# (condition). The compiler takes it as true from here on, and the graph checks it when it runs.
promise = optional(
    "torch:_check", instead=lambda _: None, cost="rows whose number the data decide cannot be compiled whole"
)
