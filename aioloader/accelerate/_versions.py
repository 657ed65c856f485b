"""The lowest versions of Hugging Face's libraries that the integrations support."""

import importlib

_LOWEST = {"accelerate": "1.16", "transformers": "5.27", "trl": "1.7"}


def check_version(package: str) -> None:
    """Raise ``ImportError`` if an installed package is too old."""
    from packaging.version import Version  # Each of these packages depends on it.

    found, lowest = importlib.import_module(package).__version__, _LOWEST[package]
    if Version(found).release < Version(lowest).release:
        raise ImportError(
            f"aioloader needs {package} {lowest} or later, but this is {package} {found}. "
            f"Upgrade it with `pip install -U {package}`."
        )
