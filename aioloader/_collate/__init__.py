"""Turning samples into batches, and walking the containers that both are made of."""
