"""Adapters for training frameworks. Importing one registers narrowgauge with its framework."""
