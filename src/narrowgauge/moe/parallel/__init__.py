"""Expert parallelism: dispatching tokens to the ranks that hold their experts, and combining the results.

From all ranks' counts, a token's source rank works out which row each of its slots becomes on the expert
rank. There the rows are sorted by expert, then by source rank, then by token. A token crosses to an expert
rank once, however many of its experts are there, and comes back from it as one sum.
"""
