"""Muon on DTensors: where their shards lie, which rank orthogonalizes what, and the exchange between them."""
