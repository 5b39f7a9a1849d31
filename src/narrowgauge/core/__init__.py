"""Formats, ragged groups, back-end choice and errors: what every other layer shares."""
