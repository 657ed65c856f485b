"""Showing one of our datasets to TRL as one of Hugging Face's. Only TRL's users import this."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import datasets

from aioloader._controls import users_iterable
from aioloader._data.stream import tree_of
from aioloader._dataset import dataset_over
from aioloader._loader import DataLoader
from aioloader.transformers._labels import Labeller


class TrlView(datasets.IterableDataset):  # type: ignore[misc]
    """Has the members with which TRL prepares a dataset, and none of its base's state.

    Iterating it gives only the first sample, by which TRL tells the format.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = _with_our_steps(dataset)
        self._first = first_sample(self.dataset)
        self._labeller: Labeller | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield dict(self._first)

    def __repr__(self) -> str:
        return repr(self.dataset)

    @property
    def column_names(self) -> list[str]:
        return list(self._first)

    def labelled_by(self, labeller: Labeller) -> Self:
        """Return a view whose samples get labels as soon as they have tokens."""
        labeller = labeller.for_data_like(self._first)
        view = self._then(labeller.label_given)
        view._labeller = labeller
        return view

    def map(
        self,
        function: Callable[..., Any],
        *,
        fn_kwargs: Mapping[str, Any] | None = None,
        remove_columns: str | Sequence[str] | None = None,
        batched: bool = False,
    ) -> Self:
        if batched:
            raise TypeError("This trainer maps whole batches, so it needs a datasets.Dataset.")
        if isinstance(remove_columns, str):
            remove_columns = [remove_columns]
        removed = remove_columns or ()
        keywords = fn_kwargs or {}
        labeller = self._labeller

        @functools.wraps(function)  # The loader's statistics name each step by its function.
        def step(sample: Mapping[str, Any]) -> dict[str, Any]:
            merged = {**sample, **function(dict(sample), **keywords)}
            kept = {name: value for name, value in merged.items() if name not in removed}
            return kept if labeller is None else labeller.label(kept)

        return self._then(step)

    def filter(self, function: Callable[[Any], Any]) -> Self:
        view = self._copy()
        view.dataset = self.dataset.filter(function)
        return view

    def shuffle(self, seed: int) -> Self:
        """Do nothing, since the loader shuffles."""
        return self

    def _then(self, step: Callable[[Any], dict[str, Any]]) -> Self:
        view = self._copy()
        view.dataset = self.dataset.map(step)
        view._first = step(self._first)
        return view

    def _copy(self) -> Self:
        # copy.copy would call the base's __setstate__, which needs state that a view lacks.
        view = object.__new__(type(self))
        view.__dict__.update(vars(self))
        return view


def _with_our_steps(dataset: Any) -> Any:
    """Return a dataset with the same samples whose ``map`` and ``filter`` are ours."""
    return dataset_over(tree_of(dataset))


def first_sample(dataset: Any) -> Mapping[str, Any]:
    """Read the first sample, and leave a stream where it was."""
    source = users_iterable(dataset)
    position = copy.deepcopy(source.state_dict()) if hasattr(source, "state_dict") else None
    if position is None and (hasattr(source, "__next__") or hasattr(source, "__anext__")):
        raise TypeError(
            f"TRL reads a first sample to learn the format, which a {type(source).__name__} would "
            "not give again. Pass an object whose __iter__ starts from the beginning."
        )
    with DataLoader(dataset, None, num_workers=0, world_size=1) as loader:
        sample = next(iter(loader), None)
    if position is not None:
        source.load_state_dict(position)
    if not isinstance(sample, Mapping):
        found = "it is empty" if sample is None else f"its first is a {type(sample).__name__}"
        raise TypeError(f"TRL needs a dataset whose samples are dicts, but {found}: {dataset!r}.")
    return sample
