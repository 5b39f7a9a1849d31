"""`narrowgauge bench quant`: the casts, as a share of the bandwidth of a copy."""
