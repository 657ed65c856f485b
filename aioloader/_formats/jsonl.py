"""JSON Lines: one object a line. Lines end with LF, CRLF or CR, and blank ones are no rows."""

import codecs
import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import msgspec
import numpy as np

from aioloader._base.arrays import Bytes, Indices
from aioloader._base.errors import DataError
from aioloader._base.work import yielding
from aioloader._data.files import DependsOn
from aioloader._dataset import Dataset, IterableDataset
from aioloader._formats.decoding import as_text
from aioloader._formats.registry import HEAD_BYTES, Columns, Format, Options, register
from aioloader._formats.sequential.node import SequentialNode
from aioloader._formats.sequential.record_format import BadRow, RecordFormat, Sample, project
from aioloader._formats.sequential.stream import SequentialStream
from aioloader._storage.cache.api import CacheLike
from aioloader._storage.protocol import Files

_BOM = codecs.BOM_UTF8
_END_OF_FILE = b"\x1a"
"""Windows' ``copy`` leaves this after the files that it joins."""
_INCOMPLETE_ENDINGS = (b"\r", _BOM[:1], _BOM[:2])
_LF, _CR = b"\n\r"
_MAY_BE_BLANK = np.array([byte in b" \t\v\f" + _END_OF_FILE + _BOM[:1] for byte in range(256)])
"""By a line's first byte, whether it takes a closer look to tell if the line is a row."""
_FOREIGN_STARTS = {b"PAR1": "Parquet", b"\x93NUMPY": "NumPy", b"PK\3\4": "zip"}
_TYPE_NAMES = {
    bool: "bool",
    int: "int64",
    float: "float64",
    str: "string",
    list: "list",
    dict: "object",
    type(None): "null",
}

_decode = msgspec.json.Decoder().decode


class Jsonl(RecordFormat):
    """Finds where a file's lines start, and parses only the first, for the schema."""

    format = "jsonl"
    kind = "JSON Lines"
    text = True
    max_row_bytes = 256 << 20

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._withheld = b""
        self._line_start = 0
        self._counted = False
        """Whether the line in progress is already known to be a row."""
        self._first: bytearray | None = bytearray()
        """The first row's line, until it is whole."""
        self._empty = True

    def enter(self, position: int, rows: int, lines: int) -> None:
        super().enter(position, rows, lines)
        self._line_start, self._first, self._empty = position, None, False

    def feed(self, data: bytes) -> None:
        self.position += len(data)
        data = self._withheld + data
        # The next piece may complete a CRLF or a byte-order mark.
        keep = next((len(end) for end in _INCOMPLETE_ENDINGS if data.endswith(end)), 0)
        self._withheld = data[len(data) - keep :]
        self._split(data[: len(data) - keep], self.position - len(data))

    def finish(self) -> None:
        self._split(self._withheld, self.position - len(self._withheld))
        self._describe([b"\n"])

    def _split(self, data: bytes, offset: int) -> None:
        """Note the rows that start in ``data``, which lies at this offset in the file."""
        if not data:
            return
        if not offset:
            self._refuse_foreign(data)
        content = np.frombuffer(data, np.uint8)
        edges = _line_edges(content, has_returns=b"\r" in data)
        firsts = content[edges[:-1]]
        is_row = (firsts != _LF) & (firsts != _CR)

        def line(number: int) -> bytes:
            return _blanked(data[edges[number] : edges[number + 1]])

        for number in yielding(np.flatnonzero(_MAY_BE_BLANK[firsts]).tolist()):
            is_row[number] = not line(number).isspace()
        starts = offset + edges[:-1]
        # The first line may have begun in the piece before, and may have been counted there.
        starts[0] = self._line_start
        is_row[0] |= self._counted
        new = np.flatnonzero(is_row)[int(self._counted) :]
        self.starts.frombytes(starts[new].tobytes())
        self.lines.frombytes((self.lines_seen + 1 + new).astype(np.int64).tobytes())
        if self._empty and len(new):
            self.starts[0] = 0  # Rows tile the file, so blank lines at its start join the first.
            self._empty = False
        whole = data.endswith((b"\n", b"\r"))
        self.lines_seen += len(starts) - (not whole)
        self._line_start = offset + len(data) if whole else int(starts[-1])
        self._counted = not whole and bool(is_row[-1])
        self.check_length(offset + len(data) - self._line_start)
        if self._first is not None and is_row.any():
            self._describe(map(line, range(int(is_row.argmax()), len(starts))))

    def _describe(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if self._first is None:
                return
            self._first += line if self._first else line.lstrip()
            if self._first.endswith((b"\n", b"\r")):
                # A bad line is reported when it is read, where it can be skipped.
                with contextlib.suppress(BadRow):
                    self.schema = {
                        key.encode(errors="replace").decode(): _TYPE_NAMES[type(value)]
                        for key, value in self.parse(bytes(self._first), None).items()
                    }
                self._first = None

    def _refuse_foreign(self, head: bytes) -> None:
        for start, kind in _FOREIGN_STARTS.items():
            if head.startswith(start):
                raise DataError(f"{self.name} is a {kind} file, not JSON Lines.")
        if head[257:262] == b"ustar" and b"\0" in head[:257]:
            raise DataError(f"{self.name} is a tar file, not JSON Lines.")

    @staticmethod
    def parse(row: bytes, columns: Sequence[str] | None) -> Sample:
        try:
            sample = _decode(row)
        except (msgspec.DecodeError, ValueError, RecursionError):
            sample = _parse_leniently(row)
        if type(sample) is not dict:
            raise BadRow(
                f"it holds a JSON {_TYPE_NAMES[type(sample)]}, not an object. "
                "Write one object a line, as `jq -c '.[]'` does from a list"
            )
        return sample if columns is None else project(sample, columns)

    @staticmethod
    def parse_together(rows: Sequence[bytes], columns: Sequence[str] | None) -> list[Sample] | None:
        try:
            samples = list(map(_decode, rows))
            if set(map(type, samples)) != {dict}:
                return None
            if columns is None:
                return samples
            return [{column: sample[column] for column in columns} for sample in samples]
        except (msgspec.DecodeError, ValueError, RecursionError, KeyError):
            return None


def _line_edges(content: Bytes, *, has_returns: bool) -> Indices:
    """Return where each line starts in some text, and where the text ends."""
    is_end = content == _LF
    if has_returns:
        is_end[:-1] |= (content[:-1] == _CR) & ~is_end[1:]
    is_end[-1] = True
    return np.concatenate([[0], np.flatnonzero(is_end) + 1])


def _blanked(line: bytes) -> bytes:
    """Return a line with spaces in place of the marks that joining files leaves in them."""
    return line.replace(_BOM, b"   ").replace(_END_OF_FILE, b" ")


def _parse_leniently(row: bytes) -> Any:
    """Accept byte-order marks and what Python's ``json`` writes, such as NaN, or say why not."""
    try:
        text = row.decode().strip(" \t\r\n\v\f\x1a\ufeff")
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise BadRow(
            f"it is not UTF-8 (byte {row[error.start]:#x}). Save the file as UTF-8"
        ) from None
    except json.JSONDecodeError as error:
        reason = f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        reason += f": {text[:40]!r}{'...' * (len(text) > 40)}"
        if text in ("{", "[") or (text.startswith("{") and text.endswith("},")):
            reason += ". Write each object on one line, with no list around them, as `jq -c` does"
        raise BadRow(reason) from None
    except RecursionError:
        raise BadRow("it is nested too deeply") from None
    except ValueError as error:
        raise BadRow(str(error)) from None


class JsonlNode(SequentialNode):
    """Random access to the lines of JSON Lines files."""

    depends_on = DependsOn.OWN_FILE
    record_format = Jsonl


class JsonlStream(SequentialStream):
    """The lines of JSON Lines files, read from start to end."""

    record_format = Jsonl


def _is_json(head: bytes) -> bool:
    # A binary file may start with a brace too, as a tar does whose first member's name has one.
    text = as_text(head[:HEAD_BYTES])
    return "\0" not in text and text.lstrip().startswith(("{", "["))


JSONL = register(
    Format(
        "jsonl",
        JsonlNode,
        suffixes="jsonl|ndjson",
        recognises=_is_json,
        stream=JsonlStream,
        index="sidecar",
        has_schema=False,
    )
)


@overload
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: Literal[False] = False,
) -> Dataset: ...
@overload
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: Literal[True],
) -> IterableDataset: ...
def read_jsonl(
    files: Files,
    *,
    columns: Columns = None,
    cache: CacheLike = None,
    storage_options: Options = None,
    stream: bool = False,
) -> Dataset | IterableDataset:
    """Read JSON Lines files, plain, gzip or zstd, a line to a sample.

    With ``stream=True`` no index is built: it starts at once, but has no length.
    """
    if stream:
        return JSONL.streamed_dataset(files, columns, cache, storage_options)
    return JSONL.dataset(files, columns, cache, storage_options)
