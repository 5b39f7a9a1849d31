"""`narrowgauge bench comm`: the collectives, on several GPUs or on streams of one."""
