"""One file for each problem, under ParallelKernelBench's number. `suite/contract.py` says what it holds."""
