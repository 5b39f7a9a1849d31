"""A package, so that the ranks' processes can import `launching` and `mishaps` by name."""
