"""`narrowgauge bench muon`: the symmetric product, and the Newton-Schulz iteration."""
