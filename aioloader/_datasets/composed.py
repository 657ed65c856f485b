"""What ``pack`` and ``mix`` return, and the compositions from which a planner makes their order."""

import functools
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np

from aioloader._collate.padding import check_fill_values
from aioloader._datasets.maps import mapped
from aioloader._datasets.mixing import MixNode
from aioloader._datasets.node import Node
from aioloader._datasets.packing import PackNode, PackOptions
from aioloader._datasets.sequences import Columns


@dataclass(frozen=True)
class Packed:
    """The composition of a packed dataset."""

    rows: Node
    """The packed rows, with the maps that follow."""
    pack: PackNode
    documents: "Node | Mixture"


@dataclass(frozen=True)
class Mixture:
    """The composition of a mix."""

    sources: Mapping[str, "Composition"]
    weights: Mapping[str, float]

    def leaves(self, prefix: str = "") -> Iterator[tuple[str, "Node | Packed"]]:
        """Yield every source that is no mix itself, by its full name."""
        for name, source in self.sources.items():
            if isinstance(source, Mixture):
                yield from source.leaves(f"{prefix}{name}/")
            else:
                yield prefix + name, source


Composition: TypeAlias = Node | Packed | Mixture


def _followed_by(composition: Composition, step: Callable[[Node], Node]) -> Composition:
    """Add a step to a composition. After a mix, it is added to each source."""
    if isinstance(composition, Mixture):
        sources = {name: _followed_by(one, step) for name, one in composition.sources.items()}
        return replace(composition, sources=sources)
    if isinstance(composition, Packed):
        return replace(composition, rows=step(composition.rows))
    return step(composition)


def _node_for(composition: Composition) -> Node:
    if isinstance(composition, Mixture):
        return MixNode({name: _node_for(leaf) for name, leaf in composition.leaves()})
    return composition.rows if isinstance(composition, Packed) else composition


class ComposedDataset:
    """Packed or mixed rows. They have no index, so it is a ``DataLoader`` that reads them."""

    def __init__(self, composition: Composition) -> None:
        self._composition, self._node = composition, _node_for(composition)

    def map(self, fn: Callable[[Any], Any]) -> "ComposedDataset":
        """Apply ``fn(row)`` in the workers, or on the caller's loop if it is ``async def``."""
        return ComposedDataset(_followed_by(self._composition, lambda node: mapped(node, fn)))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "ComposedDataset":
        """Apply ``fn(row, rng)``, with a generator keyed on the seed, epoch and row."""
        step = functools.partial(mapped, fn=fn, random=True)
        return ComposedDataset(_followed_by(self._composition, step))

    def pack(
        self,
        length: int,
        *,
        columns: Sequence[str] | None = None,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
    ) -> "ComposedDataset":
        """Pack a mix's samples, as ``Dataset.pack`` does. Its weights count samples, not tokens."""
        composition = self._composition
        if not isinstance(composition, Mixture) or any(
            isinstance(x, Packed) for _, x in composition.leaves()
        ):
            raise TypeError("These rows are packed already. Pack each source once.")
        result = packed(composition, length, columns, split, pad)
        warnings.warn(
            "The weights of a mix that is packed afterwards count documents, not tokens. To weigh "
            "tokens, pack each source and mix those.",
            stacklevel=2,
        )
        return result

    async def open(self) -> None:
        """Find and index the files. Later calls are free."""
        await self._node.open()

    def __repr__(self) -> str:
        from aioloader._datasets.display.text import steps_of_rows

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
    node = PackNode({name: _node_for(leaf) for name, leaf in leaves}, options)
    return ComposedDataset(Packed(node, node, documents))
