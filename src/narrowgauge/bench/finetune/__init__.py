"""`narrowgauge bench finetune`."""
