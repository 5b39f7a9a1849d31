"""Inductor builds only a few lines around our operators."""


def compile_plainly():
    """Skip preparations that take longer than all those builds: C++ probes, and a pool of compilers."""
    from torch._inductor import config

    config.cpp.vec_isa_ok = False
    config.cpp_cache_precompile_headers = False
    config.compile_threads = 1
