"""What the pipeline does for datasets that have coroutines."""
