"""The Triton kernels of the passes. `vocab/passes.py` says what each computes."""
