"""The members of a tar archive: their headers, their names, and the links between them.

Headers, in the ustar, GNU and PAX dialects, are parsed here because ``tarfile`` cannot be fed bytes
as they arrive, and takes an archive that was cut between members for a shorter one.
"""

import re
import zlib
from array import array
from collections.abc import Set

from aioloader._base.errors import DataError
from aioloader._formats.sequential.record_format import HOW_TO_DEREFERENCE, BadRow

BLOCK = 512
END = bytes(BLOCK)
"""The block that marks the end of an archive."""

FILE_TYPES = b"0\x007"
HARD_LINK, SYMBOLIC_LINK = b"12"
EXTENSION_TYPES = b"LKxX"
"""Headers whose data gives the name, the size or the link's target of the next member."""
PREFIX_TYPES = b"LKxXg"
"""Headers that describe a later member, and are not members themselves."""

_TYPES_WITHOUT_DATA = b"123456"
_GNU_LONG_NAME, _GNU_LONG_TARGET, _GNU_SPARSE = b"LKS"
_MAX_EXTENSION_BYTES = 1 << 20
_SPARSE = "it has a sparse member; write the archive without tar's --sparse"


class HeaderReader:
    """Reads an archive's headers in order, and applies extended ones to the next member."""

    __slots__ = ("long_target", "name", "size", "target")

    def __init__(self) -> None:
        self.name: bytes | None = None
        self.size: int | None = None
        self.long_target: bytes | None = None
        self.target = b""
        """The name of the member that the latest hard link stands for."""

    def read(self, header: bytes) -> tuple[int, int, bytes]:
        """Return a header's type, the size of the data that follows it, and its member's name."""
        _verify(header)
        kind, size = header[156], _number(header[124:136])
        if kind in PREFIX_TYPES:
            if size > _MAX_EXTENSION_BYTES:
                raise BadRow(f"an extended header claims {size:,} bytes")
            return kind, size, b""
        if kind == _GNU_SPARSE:
            raise BadRow(_SPARSE)
        name = self.name
        if name is None:
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
        if self.size is not None:
            size = self.size
        if kind == HARD_LINK:
            self.target = self.long_target or header[157:257].partition(b"\0")[0]
        self.name = self.size = self.long_target = None
        return kind, 0 if kind in _TYPES_WITHOUT_DATA else size, name

    def extend(self, kind: int, data: bytes) -> None:
        """Take the data of an extended header."""
        if kind == _GNU_LONG_NAME:
            self.name = data.partition(b"\0")[0]
            return
        if kind == _GNU_LONG_TARGET:
            self.long_target = data.partition(b"\0")[0]
            return
        at = 0
        while at < len(data) and data[at]:  # Each PAX record is "length key=value\n".
            digits = data[at : at + 20].partition(b" ")[0]
            end = at + int(digits) if digits.isdigit() else at
            key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
            if not (equals and end <= len(data) and value.endswith(b"\n")):
                raise BadRow("an extended header is damaged")
            if key == b"path":
                self.name = value[:-1]
            elif key == b"linkpath":
                self.long_target = value[:-1]
            elif key == b"size":
                if not value[:-1].isdigit() or len(value) > 20:
                    raise BadRow("an extended header is damaged")
                self.size = int(value)
            elif key.startswith(b"GNU.sparse."):
                raise BadRow(_SPARSE)
            at = end


def _number(field: bytes) -> int:
    """Return a header's number, which is octal text or, if it is large, binary."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        number = int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise BadRow("a header is damaged") from None
    if number < 0:
        raise BadRow("a header is damaged")
    return number


def _verify(header: bytes) -> None:
    field = header[148:156]
    # The low half of Adler-32 is one plus the sum of the bytes, and is much quicker than sum().
    excess = (zlib.adler32(header) & 0xFFFF) - 1 - sum(field) + 8 * ord(" ") - _number(field)
    # Some old programs summed signed bytes.
    if excess % 65521 and (excess - 256 * sum(byte > 127 for byte in header)) % 65521:
        raise BadRow("a header is damaged")


def padded(size: int) -> int:
    """Return the room that data of this size takes in an archive."""
    return -(-size // BLOCK) * BLOCK


# What a member's name says: its sample's key and its column, as in WebDataset.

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
        earlier = self._columns.get(key)
        if earlier is not None:
            return earlier if earlier.isdisjoint(columns) else None
        if len(self._columns) < _MAX_KEYS:
            if columns != self._last:  # Most samples have the same columns, and share one set.
                self._last = frozenset(columns)
            self._columns[key] = self._last
        return None


class HardLinks:
    """Notes an archive's members as they pass, and finds each link's data at the end.

    A hard link is a member with no data, which stands for an earlier member. ``tar`` writes one
    for each further name of a file, as in a set that was oversampled or deduplicated on a disk.
    Most archives have no link, so a member costs only three numbers, its name being a hash.
    """

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._members = array("q")
        self._links: list[tuple[int, int | None, bytes, bytes]] = []
        """The members before each link, its row if it is in a sample, its name and its target."""

    def add_file(self, name: bytes, header_start: int, size: int) -> None:
        self._members.extend((hash(name), header_start, BLOCK + size))

    def add_link(self, name: bytes, target: bytes, row: int | None) -> None:
        self._links.append((len(self._members), row, name, target))

    def resolved(self) -> list[tuple[int, int, int]]:
        """Return each sample's link as its row, and the start and length of the member it means."""
        wanted = {hash(target) for *_, target in self._links}
        places: dict[int, tuple[int, int]] = {}
        found, passed = [], 0
        for before, row, name, target in self._links:
            # A name may come twice, and a link means the last member that had it until then.
            for at in range(passed, before, 3):
                if self._members[at] in wanted:
                    places[self._members[at]] = self._members[at + 1], self._members[at + 2]
            passed = before
            place = places.get(hash(target))
            if place is not None:
                places[hash(name)] = place
                if row is not None:
                    found.append((row, *place))
            elif row is not None:
                raise DataError(
                    f"In {self._archive}, {name.decode(errors='replace')!r} is a hard link to "
                    f"{target.decode(errors='replace')!r}, which is not an earlier file of the "
                    f"archive. {HOW_TO_DEREFERENCE}"
                )
        return found
