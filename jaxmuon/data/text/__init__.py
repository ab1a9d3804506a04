"""A stream of tokens on disk."""
