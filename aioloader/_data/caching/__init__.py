"""``Dataset.cache``: samples that are computed a block at a time, and kept on disk."""
