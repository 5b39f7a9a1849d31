"""The collectives' kernels, in portable Triton. A rank writes into its own memory, and its peers read it."""
