"""Races against other loaders. Run `python -m benchmarks --help` from the repository's root."""
