"""The functions that make datasets over files."""
