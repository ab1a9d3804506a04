"""Dense, sparse and cached attention, and the indexer that selects keys."""
