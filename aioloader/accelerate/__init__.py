"""Loaders for Hugging Face Accelerate. Use them in place of ``accelerator.prepare(loader)``."""

from aioloader.accelerate._evaluation import eval_loader
from aioloader.accelerate._training import train_loader

__all__ = ["eval_loader", "train_loader"]
