"""Compares and times a step's kernels, and chooses among them."""
