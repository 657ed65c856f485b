"""Formats whose rows can only be found by reading through the file: tar and JSON Lines."""
