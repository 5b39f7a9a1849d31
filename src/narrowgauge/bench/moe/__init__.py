"""`narrowgauge bench moe`: a whole MoE block, router included, beside transformers'."""
