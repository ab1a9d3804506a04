"""Holds layers as stacked arrays."""
