"""From documents to samples, and from samples to batches."""
