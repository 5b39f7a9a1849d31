"""The collectives' kernels, in portable Triton. They pull: a rank writes locally, and its peers read it."""
