"""`a @ b`, summed over the ranks tile by tile.

Block b computes the same tiles on every rank, one to a step. Each rank writes its part of a tile into the
slot of the rank that owns those rows, and after the barrier the owner adds the parts up. For an all-reduce
it leaves the sum in its next slot, where the others collect it one step later.
"""
