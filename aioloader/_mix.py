"""``mix``, which checks its arguments and returns the dataset."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from aioloader._data.mix import MixNode, sources_of
from aioloader._data.node import Node
from aioloader._data.source_column import SourceColumn, column_is_taken, source_columns
from aioloader._data.stream import OLDER_NODE, tree_before_version_4, tree_of
from aioloader._dataset import IterableDataset, dataset_over
from aioloader._order.mixing import weighted
from aioloader._order.state import Recipe

_Stages: TypeAlias = tuple[tuple[int, dict[str, float]], ...]


def mix(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]],
    *,
    max_epochs: Mapping[str, int] | None = None,
    source_column: str | None = None,
) -> IterableDataset:
    """Interleave datasets, so that each has its weight's share of any first rows.

    A source that runs out starts its next epoch. Weights count rows, so over packed sources
    they count tokens. A saved state is keyed by name, and loads under other weights and sources.

    Args:
        datasets: The sources, by name.
        weights: A weight for each name, or a list of ``(row, weights)`` stages that starts at row
            0. The rows are those that this mix has given on all ranks together.
        max_epochs: By name, the epochs after which a source leaves, so that the others share its
            weight. If every source has a limit, the mix ends when all have left.
        source_column: The name of a column to add, with the source's place in ``datasets``.
            Where the mix is packed afterwards, it has a value for each token.
    """
    if not (isinstance(datasets, Mapping) and isinstance(weights, Mapping | list | tuple)):
        raise TypeError('mix() takes two mappings, as in mix({"web": web}, {"web": 1.0}).')
    if not all(isinstance(name, str) and name for name in datasets):
        raise TypeError(f"The names of a mix must be text, but they are {list(datasets)}.")
    names = sorted(datasets)
    stages = _stages(weights, names)
    sources = {name: _source(name, datasets[name]) for name in names}
    recipe = Recipe(stages, _limits({} if max_epochs is None else max_epochs, sources, stages))
    if source_column is not None:
        _check_column(source_column, sources)
    places = {name: place for place, name in enumerate(datasets)}

    def mixed(sources: dict[str, Node]) -> MixNode:
        if source_column is None:
            return MixNode(sources, recipe)
        marked = {
            name: node.then(
                functools.partial(SourceColumn, column=source_column, place=places[name])
            )
            for name, node in sources.items()
        }
        return MixNode(marked, recipe)

    node = mixed(sources)
    leaves = list(sources_of(node))
    if len(dict(leaves)) < len(leaves):
        raise ValueError("Two sources have one name, since a nested one is named outer/inner.")
    if any(leaf.traits.is_packed for _, leaf in leaves):
        from aioloader._data.pack import packs_in  # A mix of plain samples does without it.

        lengths = {name: pack.options.length for name, leaf in leaves for pack in packs_in(leaf)}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"The sources of a mix must be packed to one length, not to {lengths}."
            )

    mixture: IterableDataset = dataset_over(node)
    older = {name: tree_before_version_4(datasets[name]) for name in names}
    if any(one is not None for one in older.values()):
        sources |= {name: one for name, one in older.items() if one is not None}
        vars(mixture)[OLDER_NODE] = mixed(sources)
    return mixture


def _source(name: str, dataset: Any) -> Node:
    try:
        node = tree_of(dataset)
    except TypeError as error:
        raise TypeError(f"The source {name!r} cannot be mixed. {error}") from None
    if node.traits.is_indexed and not node.is_sized:
        raise TypeError(f"The source {name!r} has no __len__, which mix() needs. Define one.")
    return node


def _stages(weights: Any, names: Sequence[str]) -> _Stages:
    if isinstance(weights, Mapping):
        return ((0, _weights(weights, names)),)
    stages: list[tuple[int, dict[str, float]]] = []
    for stage in weights:
        match stage:
            case [row, Mapping() as own] if _is_whole(row):
                if stages and row <= stages[-1][0]:
                    raise ValueError(
                        f"The rows of the stages must rise, but {row} comes after {stages[-1][0]}."
                    )
                stages.append((int(row), _weights(own, names)))
            case _:
                raise TypeError(
                    "mix() takes two mappings, or a mapping and a list of stages such as "
                    f'(1000, {{"web": 1.0}}), each with a whole number. {stage!r} is no stage.'
                )
    if not stages or stages[0][0] != 0:
        raise ValueError("The first stage of the weights must begin at row 0.")
    return tuple(stages)


def _weights(weights: Mapping[str, Any], names: Sequence[str]) -> dict[str, float]:
    if odd := weights.keys() ^ names:
        raise ValueError(f"mix() needs the same names in datasets and weights. {odd} are in one.")
    for name, weight in weights.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"The weight of {name!r} must be a number from 0 up, not {weight!r}.")
    if not any(weights.values()):
        raise ValueError("mix() needs at least one source with a weight above 0.")
    return {name: float(weights[name]) for name in names}


def _limits(
    max_epochs: Any, sources: Mapping[str, Node], stages: _Stages
) -> tuple[tuple[str, int], ...]:
    if not isinstance(max_epochs, Mapping):
        raise TypeError(f'max_epochs maps names to numbers, as in {{"web": {max_epochs!r}}}.')
    for name, epochs in max_epochs.items():
        if name not in sources:
            raise ValueError(f"max_epochs names {name!r}, but the sources are {list(sources)}.")
        if not _is_whole(epochs) or epochs < 1:
            raise ValueError(
                f"max_epochs of {name!r} must be a whole number from 1 up, not {epochs!r}."
            )
        if sources[name].traits.is_endless:
            raise ValueError(
                f"The source {name!r} is endless, so it has no epochs for max_epochs to count. "
                "Take off its repeat(), or if it is a mix, give max_epochs to all of its sources."
            )
    # The next epoch of a finite mix starts each source where its limit put the end of this one.
    unlimited = weighted(stages) - max_epochs.keys()
    if unlimited and not unlimited & weighted(stages[-1:]):
        raise ValueError(
            "Every source of the last stage has max_epochs, so the mix ends, and then all of its "
            f"sources need a limit. Give {min(unlimited)!r} one too."
        )
    return tuple((name, int(epochs)) for name, epochs in sorted(max_epochs.items()))


def _check_column(column: Any, sources: Mapping[str, Node]) -> None:
    if not (isinstance(column, str) and column):
        raise TypeError(f'source_column must be a name, such as "source", not {column!r}.')
    for source in sources.values():
        if any(column in columns for columns in source_columns(source).values()):
            raise column_is_taken(column)


def _is_whole(number: Any) -> bool:
    """Tell whether a value is a whole number, which may be written as ``2e6`` too."""
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    return is_number and math.isfinite(number) and int(number) == number
