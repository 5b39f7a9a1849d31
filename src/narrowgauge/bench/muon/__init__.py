"""`narrowgauge bench muon`: SYRK, and the Newton-Schulz iteration."""
