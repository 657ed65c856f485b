"""The dataset that ``pack`` and ``mix`` return."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from aioloader._collate.padding import check_fill_values
from aioloader._data.composition import (
    Composition,
    Mixture,
    Packed,
    followed_by,
    node_for,
    steps_of_rows,
)
from aioloader._data.maps import mapped
from aioloader._data.node import Node
from aioloader._data.packing import PackNode, PackOptions
from aioloader._data.sequences import Columns


class ComposedDataset:
    """Packed or mixed rows. They have no index, so it is a ``DataLoader`` that reads them."""

    def __init__(self, composition: Composition) -> None:
        self._composition, self._node = composition, node_for(composition)

    def map(self, fn: Callable[[Any], Any]) -> "ComposedDataset":
        """Apply ``fn(row)`` in the workers, or on the caller's loop if it is ``async def``."""
        return ComposedDataset(followed_by(self._composition, lambda node: mapped(node, fn)))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "ComposedDataset":
        """Apply ``fn(row, rng)``, with a generator keyed on the seed, epoch and row."""
        step = functools.partial(mapped, fn=fn, random=True)
        return ComposedDataset(followed_by(self._composition, step))

    def pack(
        self,
        length: int,
        *,
        columns: Sequence[str] | None = None,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
        weigh: Literal["samples"] | None = None,
    ) -> "ComposedDataset":
        """Pack a mix's samples, as ``Dataset.pack`` does, with several sources in one row.

        The mix's weights then count samples and not tokens, which ``weigh="samples"`` must
        confirm. To weigh tokens, pack each source and mix those.
        """
        composition = self._composition
        if not isinstance(composition, Mixture) or any(
            isinstance(x, Packed) for _, x in composition.leaves()
        ):
            raise TypeError("These rows are packed already. Pack each source once.")
        if weigh != "samples":
            raise ValueError(
                "The weights of a mix that is packed afterwards would count documents, not tokens. "
                "To weigh tokens, pack each source and mix those. To weigh documents, pass "
                'weigh="samples".'
            )
        return packed(composition, length, columns, split, pad)

    async def open(self) -> None:
        """Find and index the files. Later calls are free."""
        await self._node.open()

    def __repr__(self) -> str:
        return f"<ComposedDataset: {steps_of_rows(self._composition)}>"

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("Packed and mixed rows have no index. Pass the dataset to a DataLoader.")


def packed(
    documents: "Node | Mixture",
    length: int,
    columns: Sequence[str] | None,
    split: bool,
    pad: Mapping[str, Any] | None,
) -> ComposedDataset:
    """Check the arguments of ``pack``, and return its dataset."""
    if isinstance(length, bool) or not isinstance(length, numbers.Integral) or length < 1:
        raise ValueError(f"pack() needs a length of 1 token or more, not {length!r}.")
    if columns is not None and (isinstance(columns, str) or not columns):
        raise TypeError(f'columns must be a list of names, such as ["input_ids"], not {columns!r}.')
    if pad is not None and not isinstance(pad, Mapping):
        raise TypeError(f'pad maps columns to fill values, as in {{"input_ids": {pad!r}}}.')
    check_fill_values(pad or {})
    names = None if columns is None else tuple(dict.fromkeys(columns))
    options = PackOptions(int(length), Columns(names), bool(split), pad and dict(pad))
    leaves = documents.leaves() if isinstance(documents, Mixture) else [("", documents)]
    node = PackNode({name: node_for(leaf) for name, leaf in leaves}, options)
    return ComposedDataset(Packed(node, node, documents))
