"""The judge. A `client` hands tasks to a `supervisor`, which forks the ranks and owns the deadline."""
