"""The headers of tar members, in the ustar, GNU and PAX dialects.

They are parsed here because ``tarfile`` cannot be fed bytes as they arrive, and takes an
archive that was cut between members for a shorter one.
"""

import zlib

from aioloader._formats.sequential.record_format import BadRow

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
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        if (number := int(field.partition(b"\0")[0].strip() or b"0", 8)) >= 0:
            return number
    except ValueError:
        pass
    raise BadRow("a header is damaged")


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
