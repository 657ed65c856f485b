"""Keeping the documents of a packed row from attending to each other in a transformers model.

transformers finds their boundaries in ``position_ids``, but only if there is no attention mask
and no cache. Its collators add a mask, and some of its models never look for boundaries.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from aioloader._pipeline.devices import as_tensors

_IGNORED_LABEL = -100
_LEAK, _LEAK_IN_16_BITS = 1e-4, 0.05
"""The change in a document's outputs, relative to its neighbour's, that rounding cannot explain."""


@dataclass(frozen=True)
class PackedCollator:
    """Calls the trainer's collator, and restores what that did to the documents' boundaries."""

    collate_fn: Callable[[Any], Any]
    flash: bool
    """Whether the model uses flash attention, which finds boundaries only in a batch of one row."""
    isolates: bool = True
    """Whether the model respects the boundaries."""

    def __call__(self, rows: Sequence[Any]) -> Any:
        batch = self.collate_fn(rows)
        if not all(isinstance(row, Mapping) and "position_ids" in row for row in rows):
            warnings.warn(
                "These packed rows have lost their position_ids, so the documents in each attend "
                "to each other. To prevent that, keep that column in the maps after pack().",
                stacklevel=1,
            )
            return batch
        if not self.isolates:
            raise ValueError(
                "This model lets the documents of a packed row attend to each other, as it does "
                "not find their boundaries in position_ids. Batch whole documents with "
                "aioloader.BucketSampler or, to accept it, drop position_ids in a map after pack()."
            )
        batch = as_tensors(dict(batch))
        tokens = batch["input_ids"]
        positions = torch.from_numpy(np.stack([row["position_ids"] for row in rows]))
        if positions.numel() != tokens.numel():
            raise ValueError(
                f"The data_collator made input_ids of shape {tuple(tokens.shape)} from packed rows "
                f"of shape {tuple(positions.shape)}. Use one that neither pads nor cuts them."
            )
        positions = positions.view(tokens.shape)
        if getattr(batch.get("attention_mask"), "ndim", None) == 2:
            del batch["attention_mask"]  # Each padding token is a document of its own.
        if getattr(batch.get("labels"), "shape", None) == positions.shape:
            batch["labels"] = batch["labels"].masked_fill(positions == 0, _IGNORED_LABEL)
        return batch | _boundaries(positions, flash=self.flash)


def isolates_documents(model: Any, *, flash: bool) -> bool:
    """Change one document, and tell whether the output for the next in its row stays the same."""
    if getattr(model.config, "is_encoder_decoder", False):
        return False
    device = model.get_input_embeddings().weight.device
    positions = torch.arange(4, device=device).repeat(2, 2)
    tokens = torch.arange(4, 12, device=device).repeat(2, 1)
    changed = torch.cat([tokens[:, :4] + 8, tokens[:, 4:]], dim=1)
    size, was_training = model.get_input_embeddings().weight.shape[0], model.training
    model.eval()
    try:
        with torch.no_grad():
            one, other = (
                model(input_ids=ids % size, **_boundaries(positions, flash=flash))[0]
                for ids in (tokens, changed)
            )
    finally:
        model.train(was_training)
    if one.shape[:2] != tokens.shape:  # It has no output for each token to compare.
        return True
    first, second = (part.mean() for part in (one - other).float().abs().chunk(2, dim=1))
    # A mixture of experts rounds differently when the other document's tokens go elsewhere.
    narrow = model.dtype != torch.float32 or torch.is_autocast_enabled(device.type)
    return not second > first * (_LEAK_IN_16_BITS if narrow else _LEAK)


def _boundaries(positions: torch.Tensor, *, flash: bool) -> dict[str, Any]:
    """Return the model's arguments that say where the documents start."""
    arguments: dict[str, Any] = {"position_ids": positions, "use_cache": False}
    if flash:
        starts = torch.nn.functional.pad(positions.flatten(), (0, 1)) == 0
        edges = starts.nonzero().flatten().to(torch.int32)
        longest = int(edges.diff().max())
        for side in "qk":
            arguments |= {f"cu_seq_lens_{side}": edges, f"max_length_{side}": longest}
    return arguments
