"""Expert parallelism in kernels, through the group's fixed workspace. No size reaches the host."""
