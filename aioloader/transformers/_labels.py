"""Making ``SFTTrainer``'s labels from a sample's masks, so that it never trains on the prompt.

TRL looks for masks in the first sample alone, and only if it tokenizes the data itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from aioloader._collate.collate import default_collate
from aioloader.transformers._base import IGNORED_LABEL

_MASKS = ("completion_mask", "assistant_masks")

_TO_TRAIN_ON_ALL = "To train on every token, set completion_only_loss=False."


@dataclass(frozen=True)
class Labeller:
    """Applies the arguments of ``SFTConfig`` that say which tokens are trained on."""

    completion_only: bool | None
    """``None`` leaves it to the sample: one with a prompt and a completion is masked."""
    assistant_only: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config.completion_only_loss, config.assistant_only_loss)

    def for_data_like(self, first: Mapping[str, Any]) -> Self:
        """Return a labeller that demands a mask of every sample, if the first sample has one."""
        if self.completion_only is None and self._masks_in(first):
            return replace(self, completion_only=True)
        return self

    def label(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a sample with labels in place of its masks. One with no tokens stays the same."""
        if sample.get("input_ids") is None:
            return dict(sample)
        # Token files have unsigned types, which hold no -100 and which embeddings refuse.
        tokens = np.asarray(sample["input_ids"], np.int64)
        labels = tokens
        if sample.get("labels") is not None:
            labels = np.asarray(sample["labels"], np.int64)
        if labels.shape != tokens.shape:
            raise ValueError(
                f"A sample has labels of shape {labels.shape} for {len(tokens)} tokens. "
                "SFTTrainer takes that column for the tokens to train on, so rename it."
            )
        for name in self._masks_in(sample):
            if len(sample[name]) != len(tokens):
                raise ValueError(f"{name} has {len(sample[name])} values for {len(tokens)} tokens.")
            labels = np.where(np.asarray(sample[name], bool), labels, IGNORED_LABEL)
        others = {name: value for name, value in sample.items() if name not in _MASKS}
        return others | {"input_ids": tokens, "labels": labels}

    def label_given(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Label a sample as the user gave it. Raise if it has tokens and lacks a mask it needs."""
        has_prompt = all(sample.get(name) is not None for name in ("prompt", "completion"))
        completion_only = has_prompt if self.completion_only is None else self.completion_only
        needs_mask = completion_only or self.assistant_only
        if needs_mask and sample.get("input_ids") is not None and not self._marks_targets(sample):
            raise ValueError(
                "A sample has input_ids but no labels, completion_mask or assistant_masks, so the "
                f"model would be trained on its prompt. Add one of those. {_TO_TRAIN_ON_ALL}"
            )
        return self.label(sample)

    def check_packed(self, document: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        """Raise if a document says which tokens are trained on, and the rows no longer do."""
        self.label_given(document)
        if self._marks_targets(document) and not self._marks_targets(row):
            raise ValueError(
                "The packed rows have lost their samples' labels or mask, so the model would be "
                "trained on the prompts. Keep that column in pack(columns=...) and in later maps."
            )

    def collate(self, collate_fn: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
        return collate_fn([self.label_given(sample) for sample in samples])

    def collate_with_users(self, collate_fn: Callable[[Any], Any], samples: Sequence[Any]) -> Any:
        """Collate with a user's function, and raise if it trains on tokens that were masked.

        The function gets the labels beside the masks, since it may use either.
        """
        labelled = [self.label_given(sample) for sample in samples]
        if not any(IGNORED_LABEL in one.get("labels", ()) for one in labelled):
            return collate_fn(samples)
        targets = sum(_count_targets(one["labels"]) for one in labelled)
        pairs = zip(samples, labelled, strict=True)
        batch = collate_fn([{**sample, "labels": one["labels"]} for sample, one in pairs])
        if _count_targets(batch.get("labels", ())) > targets:
            raise ValueError(
                "The data_collator replaces the samples' labels, so the model would be trained on "
                "the prompts. Leave data_collator out, or use one that keeps the labels."
            )
        return batch

    def _masks_in(self, sample: Mapping[str, Any]) -> list[str]:
        names = ["assistant_masks"] if self.completion_only is False else _MASKS
        return [name for name in names if sample.get(name) is not None]

    def _marks_targets(self, sample: Mapping[str, Any]) -> bool:
        """Return whether a sample says which of its tokens are trained on."""
        return sample.get("labels") is not None or bool(self._masks_in(sample))


def _count_targets(labels: Any) -> int:
    return int(np.not_equal(np.asarray(labels), IGNORED_LABEL).sum())


def collate_packed(rows: Sequence[Mapping[str, Any]]) -> Any:
    """Stack the tokens and labels of packed rows."""
    return default_collate([{name: row[name] for name in ("input_ids", "labels")} for row in rows])
