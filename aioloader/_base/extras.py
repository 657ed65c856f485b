"""Optional dependencies, imported on use."""

import importlib
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}. Install it with `pip install {package}`, "
            f'or install aioloader with its extra: `pip install ".[{extra}]"` in a clone.',
            name=package,
        ) from None
