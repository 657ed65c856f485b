"""Keeping the documents of a packed row from attending to each other in a transformers model.

transformers finds their boundaries in ``position_ids``, but only if there is no attention mask
and no cache. Its collators add a mask, and some of its models never look for boundaries.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils.generic import is_flash_attention_requested

from aioloader._engine.devices import as_tensors
from aioloader.accelerate._checks import (
    CONTEXT_PARALLELISM,
    TO_JOIN_DOCUMENTS,
    refuse_shared_rows,
)
from aioloader.transformers._base import IGNORED_LABEL, BeforeTrainer

_LAYERS_THAT_MASK = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "moe", "mlp"}
)
"""The layers that mix tokens under the attention mask or not at all. Others carry a state."""

_LEAK = 1e-4
"""The change in a document's outputs, relative to its neighbour's, that counts as a leak."""
_LEAK_AMID_ROUNDING = 0.05
"""The same, for a model whose rounding depends on the other tokens of the batch."""


class PackedRowsMixin(BeforeTrainer):  # type: ignore[misc]
    """The part of ``TrainerMixin`` that keeps packed documents apart, or refuses them."""

    _probed: tuple[int, bool] | None = None
    """The ``id`` of the model that was probed, and whether it kept documents apart."""

    def _has_known_masks(self) -> bool:
        """Return whether the model is one of transformers', and not a module of the user's own."""
        return isinstance(getattr(self.model, "config", None), transformers.PreTrainedConfig)

    def _packed_collator(
        self, collator: Callable[[Any], Any], *, is_training: bool
    ) -> Callable[[Any], Any]:
        """Return the trainer's collator, wrapped to keep documents apart or to refuse them."""
        if not self._has_known_masks():
            reason = self._why_a_module_leaks()
            if reason is None:
                return collator
            return functools.partial(_refusing, reason, collator)
        # Sequence parallelism would cut the list of boundaries up as if it were a row.
        splits_rows = is_training and self.get_sp_size() > 1
        return PackedCollator(collator, flash=self._takes_boundaries() and not splits_rows)

    def _takes_boundaries(self) -> bool:
        """Return whether the model is given flash attention's list of document boundaries."""
        # DataParallel would cut the list of boundaries up as if it were a batch.
        return bool(is_flash_attention_requested(self.model.config) and self.args.n_gpu <= 1)

    def _check_documents(self, batch: Any) -> None:
        """Refuse a batch whose documents would reach each other. Every rank must call this."""
        if not self._has_known_masks():
            self._fit_use_cache(batch)
            return
        reason = self._why_documents_leak()
        if reason is not None:
            refuse_shared_rows(batch, reason)

    def _fit_use_cache(self, batch: Any) -> None:
        """Pass a false ``use_cache`` to a user's module if, and only if, it can take one."""
        if not isinstance(batch, MutableMapping):
            return
        batch.pop("use_cache", None)
        parameters = self._forward_parameters()
        takes_any = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        if "use_cache" in parameters or (takes_any and "position_ids" in batch):
            batch["use_cache"] = False

    def _forward_parameters(self) -> Mapping[str, inspect.Parameter]:
        module = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return inspect.signature(type(module).forward).parameters

    def _why_a_module_leaks(self) -> str | None:
        """Return why a user's own module cannot keep documents apart, if that is known."""
        if self.get_cp_size() > 1:
            return CONTEXT_PARALLELISM
        wraps = any(isinstance(one, transformers.PreTrainedModel) for one in self.model.modules())
        is_told = self._forward_parameters().keys() & {"position_ids", "segment_ids"}
        if wraps and not is_told and self.args.remove_unused_columns:
            return "This model's forward takes neither position_ids nor segment_ids"
        return None

    def _why_documents_leak(self) -> str | None:
        """Return why one of transformers' models would not keep documents apart, if so."""
        config, parallelism = self.model.config, self.accelerator.parallelism_config
        if self.get_cp_size() > 1:
            return CONTEXT_PARALLELISM
        if parallelism is not None and parallelism.sp_enabled:
            has_one_row = self.args.per_device_train_batch_size == 1
            if not (is_flash_attention_requested(config) and has_one_row):
                return (
                    "Sequence parallelism finds the documents' boundaries only with flash "
                    "attention and per_device_train_batch_size=1"
                )
        kinds = getattr(config.get_text_config(), "layer_types", None) or ()
        stateful = sorted(set(kinds) - _LAYERS_THAT_MASK)
        if stateful:
            return f"This model's {stateful[0]} layers carry their state from token to token"
        if config.is_encoder_decoder or not self._passes_probe():
            return "This model does not find the documents' boundaries in position_ids"
        return None

    def _passes_probe(self) -> bool:
        """Return whether the model keeps documents apart when tried. Each model is tried once."""
        if self._probed is not None:
            model_id, isolates = self._probed
            if model_id == id(self.model):
                return isolates
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if is_sharded and not self.accelerator._models:
            # It cannot run until the trainer has wrapped it, which comes before any step.
            return True
        device = self.args.device
        if not is_sharded:
            device = self.model.get_input_embeddings().weight.device
        with self.accelerator.autocast():
            isolates = isolates_documents(self.model, device, flash=self._takes_boundaries())
        self._probed = id(self.model), isolates
        return isolates


@dataclass(frozen=True)
class PackedCollator:
    """Calls the trainer's collator, and restores what that did to the documents' boundaries."""

    collate_fn: Callable[[Any], Any]
    flash: bool
    """Whether the model uses flash attention, which finds boundaries only in a batch of one row."""

    def __call__(self, rows: Sequence[Any]) -> Any:
        positions = _positions_of(rows)
        batch = as_tensors(dict(self.collate_fn(rows)))
        tokens = batch["input_ids"]
        if positions.numel() != tokens.numel():
            raise ValueError(
                f"The data_collator made input_ids of shape {tuple(tokens.shape)} from packed rows "
                f"of shape {tuple(positions.shape)}. Use one that neither pads nor cuts them."
            )
        positions = positions.view(tokens.shape)
        if getattr(batch.get("attention_mask"), "ndim", None) == 2:
            del batch["attention_mask"]  # Each padding token is a document of its own.
        if getattr(batch.get("labels"), "shape", None) == positions.shape:
            batch["labels"] = _within_documents(batch["labels"], tokens, positions, rows)
        return batch | _boundaries(positions, flash=self.flash)


def _refusing(reason: str, collate_fn: Callable[[Any], Any], rows: Sequence[Any]) -> Any:
    """Collate rows of one document each, and refuse others."""
    refuse_shared_rows({"position_ids": _positions_of(rows)}, reason)
    return collate_fn(rows)


def _positions_of(rows: Sequence[Any]) -> torch.Tensor:
    if not all(isinstance(row, Mapping) and "position_ids" in row for row in rows):
        raise ValueError(
            "These packed rows have lost their position_ids, so the documents in each would "
            f"attend to each other. Keep that column in your maps. {TO_JOIN_DOCUMENTS}"
        )
    return torch.from_numpy(np.stack([row["position_ids"] for row in rows]))


def _within_documents(
    labels: torch.Tensor, tokens: torch.Tensor, positions: torch.Tensor, rows: Sequence[Any]
) -> torch.Tensor:
    """Ignore the labels of padding, and those that another document would have to predict."""
    if ((labels == tokens) | (labels == IGNORED_LABEL)).all():  # The model shifts such labels.
        return labels.masked_fill(positions == 0, IGNORED_LABEL)
    if not all("segment_ids" in row for row in rows):
        return labels
    segments = torch.from_numpy(np.stack([row["segment_ids"] for row in rows]))
    return labels.masked_fill(segments.view(labels.shape) == 0, IGNORED_LABEL)


def isolates_documents(model: Any, device: torch.device, *, flash: bool) -> bool:
    """Swap the first documents of two rows, and tell whether the others' outputs stay the same.

    Both batches have the same tokens, so whatever is scaled or routed by the batch stays alike.
    """
    # There are two rows, each with two documents of four tokens.
    positions = torch.arange(4, device=device).repeat(2, 2)
    tokens = torch.arange(4, 20, device=device).view(2, 8)
    tokens %= model.config.get_text_config().vocab_size
    swapped = torch.cat([tokens[:, :4].flip(0), tokens[:, 4:]], dim=1)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = model(input_ids=tokens, **_boundaries(positions, flash=flash))[0]
            after_swap = model(input_ids=swapped, **_boundaries(positions, flash=flash))[0]
    finally:
        model.train(was_training)
    if outputs.shape[:2] != tokens.shape:  # It has no output for each token to compare.
        return True
    change = (outputs - after_swap).float().abs()
    in_swapped, in_others = change.chunk(2, dim=1)
    tolerance = _LEAK_AMID_ROUNDING if _rounds_by_batch(model, device) else _LEAK
    leaks = in_others.mean() > in_swapped.mean() * tolerance
    return not leaks


def _rounds_by_batch(model: Any, device: torch.device) -> bool:
    """Return whether a token's outputs may be rounded in another way when other tokens move.

    A dense model does the same sums for it, in any precision. Experts and quantized kernels do not.
    """
    if getattr(model, "is_quantized", False):
        return True
    is_narrow = model.dtype != torch.float32 or torch.is_autocast_enabled(device.type)
    return is_narrow and any("experts" in name for name, _ in model.named_modules())


def _boundaries(positions: torch.Tensor, *, flash: bool) -> dict[str, Any]:
    """Return the model's arguments that say where the documents start."""
    arguments: dict[str, Any] = {"position_ids": positions, "use_cache": False}
    if flash:
        # The 0 that is appended marks the end of the last document.
        starts = torch.nn.functional.pad(positions.flatten(), (0, 1)) == 0
        edges = starts.nonzero().flatten().to(torch.int32)
        longest = int(edges.diff().max())
        arguments |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
        arguments |= {"max_length_q": longest, "max_length_k": longest}
    return arguments
