"""What the rest of the optimizer is built on. It imports nothing else of ours."""
