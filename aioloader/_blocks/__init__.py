"""Blocks of samples as they are stored. Nothing here knows of nodes."""
