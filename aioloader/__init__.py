"""An asyncio-native streaming data loader for machine learning."""
