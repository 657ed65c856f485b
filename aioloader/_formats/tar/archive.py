"""Tar shards, in which neighbouring members that share a name make one sample, as in WebDataset."""

from collections.abc import Sequence
from typing import Literal, overload

from aioloader._base.errors import DataError
from aioloader._data.files import DependsOn
from aioloader._dataset import Dataset, IterableDataset
from aioloader._formats.registry import Columns, Format, Options, register
from aioloader._formats.sequential.node import SequentialNode
from aioloader._formats.sequential.record_format import (
    HOW_TO_DEREFERENCE,
    BadRow,
    RecordFormat,
    Sample,
    project,
)
from aioloader._formats.sequential.stream import SequentialStream
from aioloader._formats.tar.members import (
    BLOCK,
    END,
    EXTENSION_TYPES,
    FILE_TYPES,
    HARD_LINK,
    HOW_TO_SORT,
    KEY,
    PREFIX_TYPES,
    SYMBOLIC_LINK,
    HardLinks,
    HeaderReader,
    SeenKeys,
    is_litter,
    key_and_column,
    padded,
)
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import Files


class Tar(RecordFormat):
    """Finds where an archive's samples start. It reads headers, and skips members' data."""

    format = kind = "tar"
    text = False
    max_row_bytes = 2 << 30

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._headers = HeaderReader()
        self._pending = b""
        """Bytes from ``_next`` on, too few to act on."""
        self._next = 0
        """The offset of the next header, or of the extended header's data that is awaited."""
        self._extension: tuple[int, int] | None = None
        self._member_start = 0
        self._key: str | None = None
        self._columns: set[str] = set()
        self._seen = SeenKeys()
        self._links = HardLinks(name)
        self._samples = 0
        self._ended = False

    def enter(self, position: int, rows: int, lines: int) -> None:
        super().enter(position, rows, lines)
        self._next = self._member_start = position
        self._samples = rows

    def feed(self, data: bytes) -> None:
        self.position += len(data)
        data = self._pending + data
        base = self.position - len(data)
        try:
            while not self._ended:
                at = self._next - base
                wanted = self._extension[1] if self._extension else BLOCK
                if at + wanted > len(data):
                    break
                self._take(data[at : at + wanted])
        except BadRow as reason:
            if not self._next and not _is_tar(data):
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

    def links(self) -> Sequence[tuple[int, int, int]]:
        return self._links.resolved()

    def _take(self, data: bytes) -> None:
        if self._extension:
            self._headers.extend(self._extension[0], data)
            self._next += padded(len(data))
            self._extension = None
            return
        if data == END:
            self._end_sample()
            self._ended = True
            return
        kind, size, name = self._headers.read(data)
        if kind in EXTENSION_TYPES:
            self._extension = kind, size
            self._next += BLOCK
            return
        parts = None if is_litter(name) else key_and_column(name)
        if kind in FILE_TYPES:
            # A damaged size may not fit 64 bits, and a link to so large a member is refused anyway.
            self._links.add_file(name, self._next, min(size, self.max_row_bytes))
            if parts:
                self._add(*parts)
        elif kind == HARD_LINK:
            if parts:
                self._add(*parts)
                self.has_links = True
            self._links.add_link(name, self._headers.target, self._samples - 1 if parts else None)
        elif kind == SYMBOLIC_LINK and parts:
            raise DataError(
                f"In {self.name}, {name.decode(errors='replace')!r} is a symbolic link, which "
                f"holds no data. {HOW_TO_DEREFERENCE}"
            )
        self._next += BLOCK + padded(size)
        if kind not in PREFIX_TYPES:
            self._member_start = self._next

    def _add(self, key: str, column: str) -> None:
        if key != self._key:
            self._end_sample()
            self.starts.append(self._member_start if self._samples else 0)
            self._key, self._columns = key, set()
            self._samples += 1
        if column in self._columns or column == KEY:
            raise BadRow(f"sample {key!r} has {column!r} twice")
        self._columns.add(column)
        if self._samples == 1:
            self.schema.setdefault(KEY, "string")
            self.schema[column.encode(errors="replace").decode()] = "bytes"

    def _end_sample(self) -> None:
        if self._key is None:
            return
        apart = self._seen.add(self._key, self._columns)
        if apart:
            raise DataError(
                f"The members of a sample must be neighbours, but in {self.name} other files lie "
                f"between {f'{self._key}.{min(apart)}'!r} and "
                f"{f'{self._key}.{min(self._columns)}'!r}. {HOW_TO_SORT}"
            )

    def _check_padding(self) -> None:
        if self._pending.count(0) < len(self._pending):
            raise DataError(
                f"{self.name} goes on after its end-of-archive marker. It is damaged, or it is "
                "several archives joined with cat, which `tar --concatenate` joins properly."
            )
        self._next, self._pending = self.position, b""

    @staticmethod
    def parse(row: bytes, columns: Sequence[str] | None) -> Sample:
        return Tar.parse_linked(row, columns, ())

    @staticmethod
    def parse_linked(row: bytes, columns: Sequence[str] | None, targets: Sequence[bytes]) -> Sample:
        headers, at, links = HeaderReader(), 0, 0
        sample: Sample = {}
        litter: Sample = {}
        while at < len(row):
            start = at + BLOCK
            header = row[at:start]
            if header == END and row.count(0, at) == len(row) - at:
                break
            if start > len(row):
                raise BadRow("it ends inside a header")
            kind, size, name = headers.read(header)
            at = start + padded(size)
            if at > len(row):
                raise BadRow("it ends inside a member")
            if kind in EXTENSION_TYPES:
                headers.extend(kind, row[start : start + size])
                continue
            parts = key_and_column(name) if kind in FILE_TYPES or kind == HARD_LINK else None
            if parts:
                key, column = parts
                if is_litter(name):
                    litter |= {KEY: key, column: row[start : start + size]}
                elif sample.setdefault(KEY, key) != key or column in sample:
                    raise BadRow("it holds more than one sample")
                elif kind == HARD_LINK:
                    sample[column] = _linked_data(targets, links)
                    links += 1
                else:
                    sample[column] = row[start : start + size]
        # An older index may give litter a row of its own, which saved states count.
        sample = sample or litter
        if not sample:
            raise BadRow("it holds no sample")
        try:
            return sample if columns is None else project(sample, columns)
        except BadRow as reason:
            raise BadRow(
                f"{reason}. If that member is elsewhere in the archive, sort the archive by name"
            ) from None


def _linked_data(targets: Sequence[bytes], number: int) -> bytes:
    """Return the data of the member, header and all, that a row's link of this number means."""
    if number >= len(targets) or len(targets[number]) < BLOCK:
        raise BadRow("it holds a link that its index does not know")
    kind, size, _ = HeaderReader().read(targets[number][:BLOCK])
    # A header gives no size if an extended header before it does.
    if kind not in FILE_TYPES or size not in (0, len(targets[number]) - BLOCK):
        raise BadRow("the member that its link stands for has moved")
    return targets[number][BLOCK:]


class TarNode(SequentialNode):
    """Random access to the samples of tar shards."""

    depends_on = DependsOn.OWN_FILE
    record_format = Tar


class TarStream(SequentialStream):
    """The samples of tar shards, read from start to end."""

    record_format = Tar


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


TAR = register(
    Format(
        "tar",
        TarNode,
        suffixes="tar|tgz",
        recognises=_is_tar,
        stream=TarStream,
        index="sidecar",
        has_schema=False,
    )
)


@overload
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: Literal[False] = False,
) -> Dataset: ...
@overload
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: Literal[True],
) -> IterableDataset: ...
def read_tar(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: bool = False,
) -> Dataset | IterableDataset:
    """Read tar shards, grouped into samples as WebDataset does. Members stay ``bytes``.

    With ``stream=True`` no index is built: it starts at once, but has no length.
    """
    if stream:
        return TAR.streamed_dataset(files, columns, cache, storage_options)
    return TAR.dataset(files, columns, cache, storage_options)
