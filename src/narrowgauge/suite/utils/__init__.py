"""What ParallelKernelBench's solutions import as `utils`. The judge's ranks know it under that name."""
