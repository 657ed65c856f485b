"""Bytes to samples, one module or folder a format. Knows no loader."""
