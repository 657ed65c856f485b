"""What the integrations with Accelerate and transformers both refuse.

That is a library too old for the private members that they use, and packed rows in a job where
their documents would attend to each other.
"""

import importlib
from collections.abc import Mapping
from typing import Any

_LOWEST = {"accelerate": "1.16", "transformers": "5.27", "trl": "1.7"}

CONTEXT_PARALLELISM = "Context parallelism drops the attention mask"

TO_JOIN_DOCUMENTS = (
    "To train on each row as one document, set position_ids to np.arange(length) in a map after "
    "pack()."
)


def refuse_shared_rows(batch: Any, reason: str) -> None:
    """Raise ``ValueError`` unless the batch's ``position_ids`` make each row one document."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    # A position of 0 after a row's first token starts another document.
    if positions is None or (positions[..., 1:] == 0).any():
        raise ValueError(
            f"{reason}, so the documents of a packed row would attend to each other. Batch whole "
            f"documents, as with aioloader.BucketSampler. {TO_JOIN_DOCUMENTS}"
        )


def check_version(package: str) -> None:
    """Raise ``ImportError`` if an installed package is too old."""
    from packaging.version import Version  # Each of these packages depends on it.

    found = importlib.import_module(package).__version__
    lowest = _LOWEST[package]
    if Version(found).release < Version(lowest).release:
        raise ImportError(
            f"aioloader needs {package} {lowest} or later, but this is {package} {found}. "
            f"Upgrade it with `pip install -U {package}`."
        )
