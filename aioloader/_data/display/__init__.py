"""Showing a dataset to a person: its chain of steps as text, and its first samples as HTML."""
