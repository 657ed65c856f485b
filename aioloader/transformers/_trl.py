"""Letting TRL's ``SFTTrainer`` and ``DPOTrainer`` take any dataset, and refusing its generators."""

import copy
import functools
import inspect
from typing import Any

from aioloader._dataset_parts import is_packed, packs_in, with_sources
from aioloader.accelerate._checks import check_version
from aioloader.transformers._base import BeforeTrainer
from aioloader.transformers._labels import Labeller, collate_packed


class TrlMixin(BeforeTrainer):  # type: ignore[misc]
    """The part of ``TrainerMixin`` for TRL's trainers. It does nothing under any other.

    They take only Hugging Face's datasets, which they tokenize with ``map`` and ``filter``. So
    they are shown a ``TrlView`` of any other, which adds those steps to it as ours. TRL's own
    functions then run in the loader's workers.
    """

    completion_only_loss: bool

    def __init__(self, *args: Any, **options: Any) -> None:
        if self._trl_bases():
            check_version("trl")
            self._refuse_generating_trainer()
        if self._is_trl("SFTTrainer") or self._is_trl("DPOTrainer"):
            # The training set may be given by position or by name.
            positional = list(inspect.signature(super().__init__).parameters)[: len(args)]
            if "train_dataset" in positional:
                place = positional.index("train_dataset")
                args = (*args[:place], _view_of(args[place]), *args[place + 1 :])
            elif "train_dataset" in options:
                options["train_dataset"] = _view_of(options["train_dataset"])
        super().__init__(*args, **options)

    @classmethod
    def _trl_bases(cls) -> list[type]:
        """Return TRL's classes among the bases. They are told by name, as TRL may be absent."""
        return [base for base in cls.__mro__ if base.__module__.startswith("trl.")]

    @classmethod
    def _is_trl(cls, name: str) -> bool:
        return any(base.__name__ == name for base in cls._trl_bases())

    def _refuse_generating_trainer(self) -> None:
        for base in self._trl_bases():
            if "get_train_dataloader" in vars(base):
                raise ValueError(
                    f"TrainerMixin cannot load for {base.__name__}, which repeats each prompt in "
                    "an order that it relies on. Use it without TrainerMixin, on a "
                    "datasets.Dataset of the prompts."
                )

    def _own_dataset(self, dataset: Any) -> Any:
        """Return the dataset behind a view, or any other as it is."""
        if not self._trl_bases():
            return dataset
        from aioloader.transformers._trl_view import TrlView

        return dataset.dataset if isinstance(dataset, TrlView) else dataset

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        """Return the dataset with TRL's steps, such as tokenizing, added to it."""
        dataset = self._own_dataset(dataset)
        if not (self._is_trl("SFTTrainer") or self._is_trl("DPOTrainer")):
            return super()._prepare_dataset(dataset, *args, **options)
        call = inspect.signature(super()._prepare_dataset).bind(dataset, *args, **options)
        others = dict(list(call.arguments.items())[1:])  # They are all but the dataset, by name.
        if _is_theirs(dataset):
            return self._prepare_theirs(dataset, others)
        # Each source of a mix is prepared alone, since TRL tells a format by the first sample.
        return with_sources(dataset, lambda source: self._prepare_source(source, others))

    def _prepare_theirs(self, dataset: Any, arguments: dict[str, Any]) -> Any:
        """Let TRL prepare one of Hugging Face's datasets, under our rules for masks."""
        if self._is_trl("DPOTrainer"):
            return super()._prepare_dataset(dataset, **arguments)
        labeller = Labeller.of(arguments["args"])
        labeller.label_given(next(iter(dataset), {}))
        # By default TRL ignores a completion_mask, unless the training set has prompts as text.
        before = self.completion_only_loss
        self.completion_only_loss = labeller.completion_only is not False
        try:
            return super()._prepare_dataset(dataset, **arguments)
        finally:
            self.completion_only_loss = before

    def _prepare_source(self, source: Any, arguments: dict[str, Any]) -> Any:
        if not is_packed(source):
            return self._prepare_samples(source, arguments)
        if self._is_trl("DPOTrainer"):
            raise ValueError("DPOTrainer compares whole answers, so it cannot take packed rows.")
        # The rows are tokens of the length that was asked for, so max_length cuts nothing.
        return source

    def _prepare_samples(self, dataset: Any, arguments: dict[str, Any]) -> Any:
        """Let TRL prepare a view of the samples. If it is to pack them, our ``pack`` does that."""
        from aioloader.transformers._trl_view import TrlView

        prepare = super()._prepare_dataset
        if self._is_trl("DPOTrainer"):
            return prepare(TrlView(dataset), **arguments).dataset
        config = arguments["args"]
        view = TrlView(dataset).labelled_by(Labeller.of(config))
        if not arguments["packing"]:
            return prepare(view, **arguments).dataset
        if config.max_length is None:
            raise ValueError("packing=True needs max_length, which is the length of a row.")
        # Under "bfd" TRL cuts a sample to max_length. Under the others it goes on in the next row.
        splits = config.packing_strategy != "bfd"
        per_sample = copy.copy(config)
        per_sample.max_length = None if splits else config.max_length
        without_packing = arguments | {"args": per_sample, "packing": False}
        samples = prepare(view, **without_packing).dataset
        return samples.pack(config.max_length, columns=["input_ids", "labels"], split=splits)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        # The masks of any other dataset become labels when its batches are collated.
        theirs = {name: one for name, one in datasets.items() if _is_theirs(self._own_dataset(one))}
        super()._reject_skip_prepare_without_labels(theirs, *args)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not _is_theirs(dataset):
            raise ValueError(
                "precompute_ref_log_probs stores its results in a datasets.Dataset, which this "
                f"{type(dataset).__name__} is not. Set it to False."
            )
        return super()._precompute_ref_logps(dataset, *args, **options)

    def _collator_for(self, dataset: Any, description: str) -> Any:
        """Return the trainer's collator, which under ``SFTTrainer`` makes labels of masks first."""
        collator = self._get_collator_with_removed_columns(self.data_collator, description)
        if not self._is_trl("SFTTrainer") or _is_theirs(dataset):
            return collator
        labeller = Labeller.of(self.args)
        _check_that_masks_were_packed(dataset, labeller)
        if not _is_sft_collator(self.data_collator):
            return functools.partial(labeller.collate_with_users, collator)
        if is_packed(dataset):  # TRL's own would pad packed rows, and take each for one document.
            collator = collate_packed
        return functools.partial(labeller.collate, collator)


def _check_that_masks_were_packed(dataset: Any, labeller: Labeller) -> None:
    from aioloader.transformers._trl_view import first_sample

    for rows, sources in packs_in(dataset):
        row = first_sample(rows)
        for documents in sources:
            labeller.check_packed(first_sample(documents), row)


def _view_of(dataset: Any) -> Any:
    from aioloader.transformers._trl_view import TrlView

    return dataset if dataset is None or _is_theirs(dataset) else TrlView(dataset)


def _is_theirs(dataset: Any) -> bool:
    """Return whether a dataset is one of Hugging Face's, which TRL takes as it is."""
    import datasets

    dictionaries = (datasets.DatasetDict, datasets.IterableDatasetDict)
    return isinstance(dataset, (datasets.Dataset, datasets.IterableDataset, *dictionaries))


def _is_sft_collator(collator: Any) -> bool:
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    return type(collator) is DataCollatorForLanguageModeling
