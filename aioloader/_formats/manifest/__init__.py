"""Manifests: one file that lists a set of shards, and spares a reader from opening them all."""
