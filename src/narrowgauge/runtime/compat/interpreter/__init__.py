"""Triton's interpreter, as the judge and the tests need it on a CPU. `repairs.repair` changes it for good."""
