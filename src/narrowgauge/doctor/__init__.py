"""`narrowgauge doctor` under torchrun: the collectives and the expert-parallel layer, on a user's ranks."""
