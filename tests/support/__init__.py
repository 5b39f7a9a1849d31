"""What the tests share: the interpreter's repairs, offline compilation, dirty memory, and comparisons."""
