"""The description of packed and mixed data, from which a planner makes their order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from aioloader._data.display import listed
from aioloader._data.mixing import MixNode
from aioloader._data.node import Node
from aioloader._data.packing import PackNode


@dataclass(frozen=True)
class Packed:
    """The result of ``pack``: its node, and the documents that a planner measures for it."""

    rows: Node
    """The packed rows, with the maps that follow."""
    pack: PackNode
    documents: "Node | Mixture"


@dataclass(frozen=True)
class Mixture:
    """The result of ``mix``: its sources and their weights, by name."""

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


def followed_by(composition: Composition, step: Callable[[Node], Node]) -> Composition:
    """Add a step to a composition. After a mix, it is added to each source."""
    if isinstance(composition, Mixture):
        sources = {name: followed_by(one, step) for name, one in composition.sources.items()}
        return replace(composition, sources=sources)
    if isinstance(composition, Packed):
        return replace(composition, rows=step(composition.rows))
    return step(composition)


def node_for(composition: Composition) -> Node:
    """Return the node that reads a composition's rows."""
    if isinstance(composition, Mixture):
        return MixNode({name: node_for(leaf) for name, leaf in composition.leaves()})
    return composition.rows if isinstance(composition, Packed) else composition


def steps_of_rows(composition: Composition) -> str:
    """Return the steps of packed or mixed rows. A map after a mix shows on each of its sources."""
    if isinstance(composition, Mixture):
        sources = [f"{name!r}: {steps_of_rows(one)}" for name, one in composition.sources.items()]
        weights = [f"{name!r}: {weight:g}" for name, weight in composition.weights.items()]
        return f"mix({{{listed(sources, str)}}}, {{{listed(weights, str)}}})"
    if not isinstance(composition, Packed):
        return composition.describe()
    maps = composition.rows.describe().removeprefix(composition.pack.describe())
    return steps_of_rows(composition.documents) + composition.pack.call_text() + maps
