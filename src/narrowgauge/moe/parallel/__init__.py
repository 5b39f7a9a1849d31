"""Expert parallelism: moving tokens to the ranks that own their experts, and results back.

A token's home works out, from all ranks' counts, which row each of its slots becomes on the expert's owner.
There the rows are sorted by expert, then by home, then by token. A token crosses to an owner once, however
many of its experts are there, and comes back from it as one sum.
"""
