"""Refusing packed rows where their documents would attend to each other."""

from collections.abc import Mapping
from typing import Any

CONTEXT_PARALLELISM = "Context parallelism drops the attention mask"

TO_JOIN_DOCUMENTS = (
    "To train on each row as one document, set position_ids to np.arange(length) in a map after "
    "pack()."
)


def refuse_shared_rows(batch: Any, reason: str) -> None:
    """Raise ``ValueError`` unless the batch's ``position_ids`` make each row one document."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if positions is None or (positions[..., 1:] == 0).any():
        raise ValueError(
            f"{reason}, so the documents of a packed row would attend to each other. Batch whole "
            f"documents, as with aioloader.BucketSampler. {TO_JOIN_DOCUMENTS}"
        )
