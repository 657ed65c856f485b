"""What the trainers' integrations ask about a dataset, which may be ours or the user's own."""

from collections.abc import Callable, Iterator
from typing import Any

from aioloader._data.mix import sources_of
from aioloader._data.node import Node, Traits
from aioloader._data.pack import packs_in as packs_under
from aioloader._data.stream import tree_of
from aioloader._data.take import below_takes
from aioloader._data.user import NODE, is_indexed
from aioloader._dataset import dataset_over
from aioloader._engine.collation import Collation


def _traits_of(dataset: Any) -> Traits:
    node: Node | None = getattr(dataset, "__dict__", {}).get(NODE)
    return Traits() if node is None else node.traits


def is_ours_with_no_index(dataset: Any) -> bool:
    """Return whether one of our readers or steps made a dataset that has no index or ``len``."""
    return not _traits_of(dataset).is_indexed


def is_packed(dataset: Any) -> bool:
    """Return whether a dataset's rows, or those of a source in its mix, come from ``pack``."""
    return _traits_of(dataset).is_packed


def has_index(dataset: Any) -> bool:
    """Return whether a dataset's samples can be read by index."""
    return is_indexed(dataset)


def can_shuffle(dataset: Any) -> bool:
    leaves = [node for node in tree_of(dataset).walk() if not node.parts]
    return not all(leaf.traits.reads_users_iterable for leaf in leaves)


def with_sources(dataset: Any, change: Callable[[Any], Any]) -> Any:
    """Return a mix with ``change(source)`` for each source, or else ``change(dataset)``.

    A source may be packed, and so may the result of ``change``. A ``take`` of the mix stays on
    top, and so counts the changed rows.
    """
    if not _traits_of(dataset).is_mixed:
        return change(dataset)

    def changed(source: Node) -> Node:
        return tree_of(change(dataset_over(source)))

    return dataset_over(below_takes(tree_of(dataset), lambda mix: mix.then(changed)))


def packs_in(dataset: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each packed source of a dataset, with the datasets of the documents that it packs."""
    for _, rows in sources_of(tree_of(dataset)) if is_packed(dataset) else ():
        for pack in packs_under(rows):
            yield dataset_over(rows), [dataset_over(one) for _, one in sources_of(pack.documents)]


def keep_documents_apart(dataset: Any, batch: Any) -> Any:
    """Finish a batch that was collated out of the loader's sight, as the loader would have."""
    if not is_packed(dataset):
        return batch
    return Collation(tree_of(dataset), None).keep_documents_apart(batch)
