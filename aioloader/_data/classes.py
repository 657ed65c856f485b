"""Keeping a label's meaning the same in all the datasets that are joined into one."""

from collections.abc import Sequence
from typing import Protocol, cast

from aioloader._base.errors import printable
from aioloader._data.node import Node
from aioloader._data.sources import SourceNode


class _Labelled(Protocol):
    name: str
    classes: Sequence[str]


class LabelledNode(SourceNode):
    """A source whose labels are positions in its own list of ``classes``."""


def check_same_classes(joined: Node) -> None:
    """Refuse an open sum or mix in which one label would stand for two classes."""
    sources = [
        cast(_Labelled, node.source) for node in joined.walk() if isinstance(node, LabelledNode)
    ]
    for source in sources[1:]:
        first = sources[0]
        if source.classes == first.classes:
            continue
        odd = set(first.classes) ^ set(source.classes)
        how = f"only one has {min(odd)!r}" if odd else "their order differs"
        raise ValueError(
            f"{printable(first.name)} and {printable(source.name)} cannot be joined, since their "
            f"labels stand for other classes: {how}. Give both the same list, such as "
            "classes=sorted({*a.classes, *b.classes})."
        )
