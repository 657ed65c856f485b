"""Keeping a label's meaning the same in all the datasets that are joined into one."""

from collections.abc import Sequence

from aioloader._base.errors import printable
from aioloader._data.files import FileNode
from aioloader._data.node import Node


class LabelledNode(FileNode):
    """Files whose labels are positions in their own list of ``classes``."""

    name: str
    """The folder's path or URL, with no secret in it."""
    classes: Sequence[str]


def check_same_classes(joined: Node) -> None:
    """Refuse an open sum or mix in which one label would stand for two classes."""
    sources = [node for node in joined.walk() if isinstance(node, LabelledNode)]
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
