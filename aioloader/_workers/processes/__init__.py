"""The shared-memory process pool, for Linux."""
