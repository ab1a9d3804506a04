"""A run's sources, and its position in them."""
