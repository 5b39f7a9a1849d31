"""Expert parallelism over torch.distributed, for ranks that cannot map each other's memory."""
