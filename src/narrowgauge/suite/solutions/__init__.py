"""Our solution to each problem, in a file of the same name."""
