"""What the tests share: ranks, offline compilation, dirty memory, and comparisons."""
