"""`a @ b`, summed over the ranks tile by tile.

Block b computes the same tiles on every rank, one to a step, and writes each into its slot. A tile's lines
are strips, one from each rank's shard of the rows, so after the barrier every rank has as much to add up. For
an all-reduce it leaves the sum in its next slot, where the others collect it one step later.
"""
