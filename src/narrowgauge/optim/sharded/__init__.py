"""Matrices that ranks share: Muon on DTensors, and tensor-parallel Newton-Schulz."""
