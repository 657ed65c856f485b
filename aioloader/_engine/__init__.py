"""The stages that turn an order into batches, and the thread that runs them."""
