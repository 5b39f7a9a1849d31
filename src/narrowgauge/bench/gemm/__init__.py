"""`narrowgauge bench gemm`: the grouped GEMM, its kernels and its cast."""
