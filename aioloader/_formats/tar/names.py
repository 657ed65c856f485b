"""What a tar member's name says: its sample's key and its column, as in WebDataset."""

import re
from collections.abc import Set

KEY = "__key__"
HOW_TO_SORT = (
    "Unpack the archive and pack it again in order, with `tar --sort=name -cf shard.tar FOLDER` "
    "or `find FOLDER -type f | LC_ALL=C sort | tar -cf shard.tar -T -`."
)

_METADATA = re.compile(r"__[^/]*__($|/)")
_NAME = re.compile(r"((?:.*/|)[^.]+)\.([^/]*)$")
_LITTER_FILES = (
    b"/.ds_store",
    b"/.directory",
    b"/.gitignore",
    b"/.gitkeep",
    b"/.localized",
    b"/desktop.ini",
    b"/ehthumbs.db",
    b"/thumbs.db",
    b":zone.identifier",
)
_LITTER_FOLDER = re.compile(
    rb"/(__macosx|\$recycle\.bin|@eadir|\.(appledouble|fseventsd|ipynb_checkpoints|spotlight-v100"
    rb"|trash(es|-\d+)))/"
)
_MAX_KEYS = 200_000


def key_and_column(name: bytes) -> tuple[str, str] | None:
    """Return a member's key and column, or ``None`` if it is part of no sample."""
    path = name.decode("utf-8", "surrogateescape")
    if path.startswith("__") and _METADATA.match(path):
        return None
    folder, slash, base = path.rpartition("/")
    stem, dot, column = base.partition(".")
    if stem:
        return (folder + slash + stem, column.lower()) if dot else None
    # macOS puts a "._name" before each member, which would split every sample.
    match = None if base.startswith("._") or len(path) > 4096 else _NAME.match(path)
    return (match[1], match[2].lower()) if match else None


def is_litter(name: bytes) -> bool:
    """Return whether an operating system or a tool left this member among the user's files."""
    path = b"/" + name.lower()
    return path.endswith(_LITTER_FILES) or _LITTER_FOLDER.search(path) is not None


class SeenKeys:
    """Notices a sample whose members are not neighbours, and would be read as several samples.

    A key may well come again with columns that it had before, as in an oversampled set. To bound
    memory only an archive's first keys are kept, which an unsorted archive also repeats.
    """

    def __init__(self) -> None:
        self._columns: dict[str, frozenset[str]] = {}
        self._last: frozenset[str] = frozenset()

    def add(self, key: str, columns: Set[str]) -> frozenset[str] | None:
        """Note a run of members. Return the key's earlier columns if they are all others."""
        if (earlier := self._columns.get(key)) is not None:
            return earlier if earlier.isdisjoint(columns) else None
        if len(self._columns) < _MAX_KEYS:
            if columns != self._last:  # Most samples have the same columns, and share one set.
                self._last = frozenset(columns)
            self._columns[key] = self._last
        return None
