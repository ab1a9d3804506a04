"""Runs a stored model on text, for `generate` and for benchmarks. Its names are not public."""
