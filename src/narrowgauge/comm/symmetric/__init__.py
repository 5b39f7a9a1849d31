"""The transport for ranks that can map each other's memory."""
