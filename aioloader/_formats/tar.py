"""Tar shards, in which neighbouring members that share a name make one sample, as in WebDataset.

The headers are parsed here because ``tarfile`` cannot be fed bytes as they arrive, and takes
an archive that was cut between members for a shorter one.
"""

import re
import zlib
from collections.abc import Sequence

from aioloader._base.errors import DataError
from aioloader._formats.sequential.record_format import BadRow, RecordFormat, Sample, project
from aioloader._formats.sequential.source import SequentialSource
from aioloader._formats.sequential.stream import SequentialStream

KEY = "__key__"

_BLOCK = 512
_END = bytes(_BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20

_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"
_EXTENSION_TYPES = b"LxX"
_PREFIX_TYPES = b"LKxXg"
_GNU_LONG_NAME, _GNU_SPARSE = b"LS"
_SPARSE = "it has a sparse member; write the archive without tar's --sparse"

_METADATA = re.compile(r"__[^/]*__($|/)")
_NAME = re.compile(r"((?:.*/|)[^.]+)\.([^/]*)$")


class _Headers:
    """Reads headers in order. Some only describe the member that follows them."""

    __slots__ = ("name", "size")

    def __init__(self) -> None:
        self.name: bytes | None = None
        self.size: int | None = None

    def read(self, header: bytes) -> tuple[int, int, bytes | None]:
        """Return the type, the bytes of data that follow and, for a regular file, its name."""
        _verify(header)
        kind, size = header[156], _number(header[124:136])
        if kind in _PREFIX_TYPES:
            if size > _MAX_EXTENSION_BYTES:
                raise BadRow(f"an extended header claims {size:,} bytes")
            return kind, size, None
        if kind == _GNU_SPARSE:
            raise BadRow(_SPARSE)
        name = self.name
        if name is None:
            name = header[:100].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
        if self.size is not None:
            size = self.size
        self.name = self.size = None
        if kind in _FILE_TYPES:
            return kind, size, name
        return kind, 0 if kind in _TYPES_WITHOUT_DATA else size, None

    def extend(self, kind: int, data: bytes) -> None:
        if kind == _GNU_LONG_NAME:
            self.name = data.partition(b"\0")[0]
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


def _split(name: bytes) -> tuple[str, str] | None:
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


def _padded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class Tar(RecordFormat):
    format = kind = "tar"
    text = False
    max_row_bytes = 2 << 30

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._headers = _Headers()
        self._pending = b""
        """Bytes from ``_next`` on, too few to act on."""
        self._next = 0
        self._extension: tuple[int, int] | None = None
        self._member_start = 0
        self._key: str | None = None
        self._columns: set[str] = set()
        self._samples = 0
        self._ended = False

    def feed(self, data: bytes) -> None:
        self.position += len(data)
        data = self._pending + data
        base = self.position - len(data)
        try:
            while not self._ended:
                at = self._next - base
                wanted = self._extension[1] if self._extension else _BLOCK
                if at + wanted > len(data):
                    break
                self._take(data[at : at + wanted])
        except BadRow as reason:
            if not self._next and data[257:262] != b"ustar":
                raise DataError(f"{self.name} is not a tar archive.") from None
            raise DataError(f"Cannot read {self.name} at byte {self._next:,}: {reason}.") from None
        self._pending = data[self._next - base :]
        if self._ended:
            self._check_padding()

    def skip(self, most: int) -> int:
        skipped = min(max(self._next - self.position, 0), most)
        self.position += skipped
        return skipped

    def finish(self) -> None:
        if self._ended:
            return
        if not self.position:
            raise DataError(f"{self.name} is empty, so it is not a tar archive.")
        if not self._next:
            raise DataError(f"{self.name} is cut short, or is not a tar archive.")
        where = "inside a header" if self._pending or self._extension else "after a member"
        if self._next > self.position:
            where = "inside a member"
        raise DataError(
            f"{self.name} is cut short: it ends {where}, at byte {self.position:,}, "
            "with no end-of-archive marker. Copy or write it again."
        )

    def _take(self, data: bytes) -> None:
        if self._extension:
            self._headers.extend(self._extension[0], data)
            self._next += _padded(len(data))
            self._extension = None
            return
        if data == _END:
            self._ended = True
            return
        kind, size, name = self._headers.read(data)
        if kind in _EXTENSION_TYPES:
            self._extension = kind, size
            self._next += _BLOCK
            return
        if name is not None and (parts := _split(name)):
            self._add(*parts)
        self._next += _BLOCK + _padded(size)
        if kind not in _PREFIX_TYPES:
            self._member_start = self._next

    def _add(self, key: str, column: str) -> None:
        if key != self._key:
            self.starts.append(self._member_start if self._samples else 0)
            self._key, self._columns = key, {KEY}
            self._samples += 1
        if column in self._columns:
            raise BadRow(f"sample {key!r} has {column!r} twice")
        self._columns.add(column)
        if self._samples == 1:
            self.schema.setdefault(KEY, "string")
            self.schema[column.encode(errors="replace").decode()] = "bytes"

    def _check_padding(self) -> None:
        if self._pending.count(0) < len(self._pending):
            raise DataError(
                f"{self.name} goes on after its end-of-archive marker. It is damaged, or it is "
                "several archives joined with cat, which `tar --concatenate` joins properly."
            )
        self._next, self._pending = self.position, b""

    @staticmethod
    def parse(row: bytes, columns: Sequence[str] | None) -> Sample:
        headers, at = _Headers(), 0
        sample: Sample = {}
        while at < len(row):
            start = at + _BLOCK
            header = row[at:start]
            if header == _END and row.count(0, at) == len(row) - at:
                break
            if start > len(row):
                raise BadRow("it ends inside a header")
            kind, size, name = headers.read(header)
            at = start + _padded(size)
            if at > len(row):
                raise BadRow("it ends inside a member")
            if kind in _EXTENSION_TYPES:
                headers.extend(kind, row[start : start + size])
            elif name is not None and (parts := _split(name)):
                key, column = parts
                if sample.setdefault(KEY, key) != key or column in sample:
                    raise BadRow("it holds more than one sample")
                sample[column] = row[start : start + size]
        if not sample:
            raise BadRow("it holds no sample")
        return sample if columns is None else project(sample, columns)


class TarSource(SequentialSource):
    record_format = Tar


class TarStream(SequentialStream):
    record_format = Tar
