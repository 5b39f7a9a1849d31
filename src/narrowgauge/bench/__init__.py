"""Benchmarks: each checks its results first, then times them beside the peers."""
